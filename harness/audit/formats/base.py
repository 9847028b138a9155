"""What the reader of a format says."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import cache
from typing import ClassVar, NamedTuple

from torch import Tensor

from ....backends.errors import UsageError
from ....backends.native.layouts import PACKINGS
from ....backends.native.storage import Storage
from ....backends.spec import Recipe
from ....backends.spec.formats import INTEGERS
from ....reports.words import count
from ..files.config import Config
from ..files.folder import Folder, StoredModule
from ..files.names import is_head, last_word, spellings
from ..files.renames import loaded_name
from ..files.tensors import FLOATS
from ..flaws import Flaw, setting_named
from ..weight import Slot, Weight, WeightFormat
from .assembly import assemble
from .rotations import Rotations

ANY_FLOAT = tuple(FLOATS)
E4M3_BYTES = ("F8_E4M3",)
E8M0_BYTES = ("U8", "F8_E8M0")
FP8_CODES = Slot("weight", E4M3_BYTES)
FLOAT_SCALES = Slot("weight_scale", ANY_FLOAT)
E4M3_SCALES = Slot("weight_scale", E4M3_BYTES)
EXPONENTS = Slot("weight_scale", E8M0_BYTES)
NIBBLES = Storage(PACKINGS["low"])
WORDS = Storage(PACKINGS["int32"])
UNSIGNED_WORDS = Storage(PACKINGS["int32"], unsigned=True)


class InputFactors(NamedTuple):
    """What loaders multiply a module's input by, where a tensor of the quantization says so."""

    factors: Tensor
    origin: str


class Reader(ABC):
    name: ClassVar[str]
    producers: ClassVar[tuple[str, ...]] = ()
    """The libraries whose dialects are tried on it, before the reference's."""
    lists_every_exclusion: ClassVar[bool] = False
    """Whether its producers list the head too, and every other linear layer that they leave as it is."""
    is_served_fused: ClassVar[bool] = True
    """Whether it is made for servers, which join q, k and v, gate and up, and all of a layer's experts."""
    quantizes_experts: ClassVar[bool] = True
    role_of_input_factors: ClassVar[str | None] = None

    def __init__(self, folder: Folder, settings: Config) -> None:
        """Raises `UsageError` for a config that is broken, or names a scheme that is not read."""
        self.folder = folder
        self._settings = settings
        self.exclusions: dict[str, list[str]] = {}
        """Each list of modules that are left unquantized, by its place in the config."""
        self.rotations = Rotations(folder, settings.section("transform_config"))
        self.unknown_change: str | None = None
        """In words, one that the config declares and that the audit cannot undo."""

    @abstractmethod
    def format_of(self, module: StoredModule) -> WeightFormat | None:
        """What the config gives the module, unless it is excluded."""

    def weights(self, module: StoredModule, format: WeightFormat) -> list[Weight]:
        return assemble(module, format)

    def input_factors(self, name: str) -> InputFactors | None:
        stored = self.folder.modules[name].tensors.get(self.role_of_input_factors or "")
        return InputFactors(stored.read().float(), last_word(stored.name)) if stored and stored.count else None

    def without_a_format(self) -> Flaw:
        """For a module that is quantized all the same."""
        return Flaw("excluded-yet-quantized", "it is quantized, and the config gives it no scheme")

    def demands(self, name: str) -> bool:
        """Whether the config speaks of this very module as quantized."""
        return False

    def may_convert(self, name: str) -> bool:
        """For a router, a tower or a draft layer: whether some loaders take it for quantized unless it is excluded."""
        return False

    def flaws(self) -> Iterator[tuple[str, Flaw]]:
        """What its config gets wrong for the model as a whole, each with the name that its result has."""
        yield from self.rotations.flaws()
        for key, problem in self.refusals():
            yield setting_named(key), Flaw("unusable-config", problem)
        architecture = self.folder.architecture
        is_tied = architecture.generates_text and architecture.ties_embeddings is not False
        if is_tied and not any(map(is_head, self.folder.modules)) and self.targets_the_head():
            text = "it is tied to the embedding, and the config has it quantized, so loaders expect scales for it"
            yield "lm_head", Flaw("targeted-yet-unquantized", text)

    def refusals(self) -> Iterator[tuple[str, str]]:
        """Each setting on which its loaders stop or disagree, with the reason."""
        return iter(())

    def targets_the_head(self) -> bool:
        """Whether loaders take a head for quantized even if it is tied, and so not stored."""
        return False

    def excludes_the_head(self) -> bool:
        names = [each for name in ("lm_head", "embed_out") for each in self.names_for(name)]
        return any(
            self.excludes(each, name) for listed in self.exclusions.values() for each in listed for name in names
        )

    def excludes(self, pattern: str, name: str) -> bool:
        """As transformers matches: an expression that covers the name's first words, or the name's end."""
        expression = compiled(rf"(?:{pattern})\.")
        return f".{name}".endswith(f".{pattern}") or bool(expression and expression.match(f"{name}."))

    def vllm_excludes(self, pattern: str, name: str) -> bool:
        return self.excludes(pattern, name)

    def names_for(self, module: str) -> Iterable[str]:
        """Those under which a list may speak of it. Only a model of several parts has a `language_model`."""
        is_possible = self.folder.architecture.has_parts or "language_model" in module
        names = (name for name in spellings(module) if is_possible or "language_model" not in name)
        return (*names, self.loaded_name(module))

    def loaded_name(self, module: str) -> str:
        return loaded_name(module, str(self.folder.config.values.get("model_type")))

    def note_exclusions(self, settings: Config, keys: Iterable[str]) -> None:
        """For keys that mean the same."""
        if present := [key for key in keys if settings.get(key, list) is not None]:
            self.exclusions[settings.place_of(present[0])] = [name for key in present for name in settings.texts(key)]


@cache
def compiled(pattern: str) -> re.Pattern[str] | None:
    """None for a pattern that is no expression, such as a glob that starts with a star."""
    try:
        return re.compile(pattern)
    except re.error:
        return None


def recipe_for(text: str, settings: Config) -> Recipe:
    try:
        return Recipe.parse(text)
    except UsageError as error:
        raise UsageError(f"{settings.path}: {error}") from None


def integers_for(bits: int, rule: str, block: str, settings: Config) -> Recipe:
    if f"int{bits}" not in INTEGERS:
        raise settings.unknown(f"integers of {count(bits, 'bit')}", "those of 2 to 8")
    return Recipe.integers(bits, rule, recipe_for(f"int8:block={block}", settings)["block"])
