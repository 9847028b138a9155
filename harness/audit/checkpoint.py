"""A quantized model: its folder, read by its format."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ...backends.errors import UsageError
from ...reports.model import Verdict
from .exclusions import Exclusions
from .files.folder import Folder, StoredModule
from .files.names import common_name, is_a_stack, layer_and_kind, parent_of
from .files.tensors import FLOATS, StoredMatrix
from .files.wiring import Wiring
from .flaws import Flaw, Unreadable
from .formats import reader_for
from .formats.base import Reader
from .formats.unquantized import UnquantizedReader
from .gguf.model import GgufModel
from .gguf.reader import GgufReader
from .weight import Matrix, PlainWeight, Weight, WeightFormat

CACHE_SCALES = ("k_scale", "v_scale", "q_scale", "prob_scale")
_ANYWHERE = ("bias", "input_scale", "output_scale", "k_bias", "v_bias", *CACHE_SCALES)
_BUFFERS = ("BOOL", "I64", "I32")
_WRAPPERS = ("_orig_mod.", "base_model.model.", "module.")
"""Of torch.compile, PEFT and DistributedDataParallel."""
_FOREIGN_ROLES = ("qzeros", "g_idx", "SCB")


@dataclass(frozen=True)
class ParsedModule:
    """What a module's tensors make up. It has no weights if it is not quantized, or cannot be read."""

    format: WeightFormat | None = None
    weights: tuple[Weight, ...] = ()
    flaws: tuple[Flaw, ...] = ()


class Checkpoint:
    def __init__(self, path: Path, is_a_part: bool = False) -> None:
        """A part of a pipeline need not be quantized."""
        self.folder = model_at(path)
        self.reader = _reader_of(self.folder, is_a_part)
        self.modules = self.folder.modules
        if wrapper := next((each for each in _WRAPPERS if all(name.startswith(each) for name in self.modules)), None):
            raise UsageError(f"{path}: every tensor's name starts with {wrapper}, so loaders find none of them")
        self.layers: dict[str, list[StoredModule]] = defaultdict(list)
        self.children = self.folder.children
        for name, module in self.modules.items():
            self.layers[layer_and_kind(name)[0]].append(module)
        self._exclusions = Exclusions(self.reader)
        self.wiring = Wiring(self.folder)
        self._parsed: dict[str, ParsedModule] = {}

    @cached_property
    def language_layers(self) -> list[str]:
        """Those that `num_hidden_layers` counts. None unless the language model has one list of layers."""
        is_draft = self.folder.architecture.is_draft
        layers = [layer for layer, modules in self.layers.items() if layer and not is_draft(modules[0].name)]
        return [layer for layer in layers if common_name(parent_of(layer)) in ("layers", "h")]

    def read(self, module: StoredModule) -> ParsedModule:
        if module.name not in self._parsed:
            self._parsed[module.name] = self._read(module)
        return self._parsed[module.name]

    def matrices(self, name: str) -> Sequence[Matrix]:
        """A module's weight, quantized or not, or one for each expert of a stack."""
        module = self.modules[name]
        stored = module.tensors.get("weight")
        if module.is_quantized or not stored or not stored.count:
            return self.read(module).weights
        if len(stored.shape) == 2:
            matrix = StoredMatrix(stored, *stored.shape)
            return [PlainWeight(name, matrix.T if self.folder.architecture.stores_transposed(name) else matrix)]
        if len(stored.shape) == 3 and is_a_stack(name):
            experts, rows, columns = stored.shape
            return [PlainWeight(name, StoredMatrix(stored, rows, columns, expert), expert) for expert in range(experts)]
        return []

    def shape_of(self, name: str) -> tuple[int, int] | None:
        """That of each of its matrices."""
        return next((matrix.shape for matrix in self.matrices(name)), None)

    def _read(self, module: StoredModule) -> ParsedModule:
        if self.reader.rotations.holds_one(module.name):
            return ParsedModule(flaws=tuple(self.reader.rotations.flaws_of_stored(module)))
        if module.scales_an_activation:
            is_applied = any(map(self.reader.input_factors, self.children[parent_of(module.name)]))
            return ParsedModule(flaws=() if is_applied else tuple(_not_understood(module.tensors)))
        if not module.is_quantized:
            flaws = list(self._exclusions.flaws_of_plain(module)) or _not_understood(_odd_in_plain(module))
            return ParsedModule(flaws=tuple(flaws))
        format = self.reader.format_of(module)
        flaws = list(self._exclusions.flaws_of_quantized(module, format))
        if format is None:
            return ParsedModule(flaws=tuple(flaws))
        try:
            weights = self.reader.weights(module, format)
        except Unreadable as unreadable:
            return ParsedModule(format, flaws=(*flaws, *unreadable.flaws))
        known = {*format.roles, *_ANYWHERE, self.reader.role_of_input_factors}
        unknown = [role for role in module.tensors if role not in known]
        format = replace(format, recipe=weights[0].format.recipe)
        return ParsedModule(format, tuple(weights), (*flaws, *_not_understood(unknown)))


def model_at(path: Path) -> Folder:
    """Ollama stores GGUF files without a suffix."""
    is_gguf = path.suffix.lower() in (".gguf", "") and not path.is_dir()
    return GgufModel(path) if is_gguf else Folder(path)


def _reader_of(folder: Folder, is_a_part: bool) -> Reader:
    is_quantized = any(module.is_quantized or module.has_weight_scales for module in folder.modules.values())
    if isinstance(folder, GgufModel):
        if not is_quantized:
            raise UsageError(f"{folder.path}: the model is not quantized, so it can only be an audit's --original")
        return GgufReader(folder)
    if is_a_part and not is_quantized and "quantization_config" not in folder.config.values:
        return UnquantizedReader(folder, folder.config)
    reader = reader_for(folder)
    if not is_quantized:
        raise UsageError(f"{folder.path}: its config is that of {reader.name}, and none of its weights is quantized")
    return reader


def _odd_in_plain(module: StoredModule) -> Iterator[str]:
    """Any model may have integers, such as position ids and masks."""
    for role, stored in module.tensors.items():
        is_buffer = stored.dtype in _BUFFERS or "mask" in role or role.endswith(("bias", "_ids", "_zero_point"))
        is_foreign = role in _FOREIGN_ROLES or role.startswith("weight_scale")
        if is_foreign or (stored.dtype not in FLOATS and not is_buffer and len(stored.shape) > 1):
            yield role


def _not_understood(roles: Iterable[str]) -> list[Flaw]:
    named = " and ".join(roles)
    return [Flaw("not-understood", f"its format gives no meaning to {named}", Verdict.ERROR)] if named else []
