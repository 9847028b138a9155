"""Every check of one model's modules, and the result that each module gets."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

import torch

from ...reports.model import SETTINGS, Cause, Closeness, ModuleFacts, Result, Verdict
from ...reports.words import natural_order
from .alone.codes_and_scales import flaws_in_values, read_values
from .alone.gguf_blocks import flaws_in_blocks, read_blocks
from .alone.misnamed import misnamed
from .alone.missing import absences
from .alone.plain import flaws_in_plain
from .alone.settings import implausible_settings, unusable_settings
from .alone.siblings import Siblings
from .alone.sizes import wrong_sizes
from .alone.static_scales import flaws_in_scales
from .alone.trained.marks import Marks
from .checkpoint import Checkpoint, ParsedModule
from .files.folder import StoredModule
from .files.names import common_name, layer_and_kind
from .flaws import Comparison, Flaw, gathered, setting_named
from .gguf.model import GgufModel
from .gguf.weight import GgufWeight
from .original.accounting import left_out
from .original.comparer import Comparer
from .original.devices import moved, with_room
from .original.model import Original
from .original.settings.companions import changed_companions
from .original.settings.configs import changed_settings
from .original.settings.metadata import changed_metadata

_COMPARED_CODES = 16
"""Holding a byte of codes against the original takes about so many times as long as a byte of a plain tensor."""
# After these a comparison with the original would only say the same again.
_UNDECODABLE = ("non-finite-scale", "non-finite-weight", "unusable-global-scale", "negative-scale")
_OF_ZEROS = ("vanished-scale", "zeroed-codes", "zeroed-tensor")
"""The original may have those zeros too, as in a block that was added to a model and does nothing yet."""


class Auditor:
    def __init__(self, checkpoint: Checkpoint, original: Original | None, part: str, device: str) -> None:
        self.checkpoint = checkpoint
        self.original = original
        self.part = part
        self.device = device
        self._siblings = Siblings(checkpoint)
        self._marks = Marks(checkpoint)
        self._by_name: dict[str, list[Flaw]] = defaultdict(list)
        flaws = [*checkpoint.folder.index_flaws(), *wrong_sizes(checkpoint), *checkpoint.reader.flaws()]
        flaws += [*unusable_settings(checkpoint.folder.architecture), *misnamed(checkpoint)]
        missing = list(absences(checkpoint))
        if original:
            ours = checkpoint.folder
            if isinstance(ours, GgufModel):
                flaws += changed_metadata(ours, original)
            else:
                flaws += [*changed_settings(original), *changed_companions(ours.path, original.folder.path)]
            missing = _joined(missing, list(left_out(original)))
        else:
            flaws += implausible_settings(checkpoint.folder.architecture)
        self.note([*flaws, *missing])
        self._of_the_pipeline: set[str] = set()

    @cached_property
    def _comparer(self) -> Comparer | None:
        """Each worker makes its own."""
        return Comparer(self.original, with_room(self.device)) if self.original else None

    def note(self, flaws: Iterable[tuple[str, Flaw]]) -> None:
        for name, flaw in flaws:
            self._by_name[name].append(flaw)

    def speak_for_the_pipeline(self, flaws: Sequence[tuple[str, Flaw]]) -> None:
        """For what lies in none of the parts with weights."""
        self.note(flaws)
        self._of_the_pipeline = {name for name, _ in flaws}

    def note_an_unused_original(self) -> None:
        text = "it is not known how the original is converted to this architecture, so nothing was compared with it"
        self.note([(setting_named("general.architecture"), Flaw("no-original", text, Verdict.WARNING))])

    def modules(self) -> list[StoredModule]:
        """In the model's order, with those that are absent."""
        modules = {name: StoredModule(name, {}) for name in self._by_name} | self.checkpoint.modules
        return sorted(modules.values(), key=lambda module: natural_order(module.name))

    def name_of(self, module: str) -> str:
        """As a report has it."""
        name = self.checkpoint.folder.name_of(module)
        if not self.part or name in self._of_the_pipeline:
            return name
        return name.replace(SETTINGS, f"{SETTINGS}{self.part}/") if name.startswith(SETTINGS) else f"{self.part}/{name}"

    def cost_of(self, module: StoredModule) -> int:
        """In bytes of a plain tensor."""
        return module.size * (_COMPARED_CODES if self.original and module.is_quantized else 1)

    def _compared(self, module: StoredModule, parsed: ParsedModule) -> Comparison:
        assert self._comparer and self.original
        try:
            return self._comparer.of(module, parsed)
        except torch.OutOfMemoryError:  # Another program has filled the GPU meanwhile.
            self._comparer = Comparer(self.original, "cpu")
            return self._comparer.of(module, parsed)

    def result(self, module: StoredModule) -> Result:
        parsed = self.checkpoint.read(module)
        read = (moved(weight, "cpu") for weight in parsed.weights)
        values = [read_blocks(each) if isinstance(each, GgufWeight) else read_values(each) for each in read]
        flaws = [*self._by_name.get(module.name, ()), *parsed.flaws]
        flaws += flaws_in_scales(module, parsed, self.checkpoint)
        flaws += flaws_in_plain(module, parsed, self.checkpoint.folder.architecture)
        flaws += flaws_in_values(module, parsed.weights, values)
        if parsed.weights and isinstance(parsed.weights[0], GgufWeight):
            flaws += flaws_in_blocks(values)
        comparison = Comparison()
        if module.tensors:
            flaws += self._siblings.flaws(module, parsed, max((each.peak for each in values), default=0.0))
            wrong = {flaw.id for flaw in flaws if flaw.verdict is Verdict.WRONG}
            if self._comparer and wrong.isdisjoint(_UNDECODABLE):
                comparison = self._compared(module, parsed)
                if comparison.closeness and not comparison.flaws:
                    flaws = [flaw for flaw in flaws if flaw.id not in _OF_ZEROS or flaw.verdict is not Verdict.WRONG]
                elif "vanished-scale" in wrong:
                    comparison = Comparison()
            elif not self._comparer and not wrong:
                flaws += self._marks.flaws(parsed.weights)
        flaws = sorted(gathered([*flaws, *comparison.flaws]), key=lambda flaw: (-flaw.verdict.rank, not flaw.excerpt))
        without_a_label = "unknown" if module.is_quantized else ""
        format = parsed.format.label if parsed.format else without_a_label
        name = self.name_of(module.name)
        result = Result(
            Verdict.VALID,
            format or "unquantized",
            name,
            ("checkpoint",),
            excerpt=next((flaw.excerpt for flaw in flaws if flaw.excerpt), None),
            blocks=sum(weight.grid.count for weight in parsed.weights),
            module=ModuleFacts(
                *layer_and_kind(name),
                format,
                comparison.closeness,
                comparison.error,
                comparison.detail,
                comparison.ratio,
                bool(module.tensors),
            ),
        )
        worded = self.checkpoint.folder.in_its_own_words
        causes = [
            Cause(flaw.id, flaw.verdict, worded(flaw.text), None, flaw.blocks, flaw.excerpt and flaw.excerpt.block)
            for flaw in flaws
        ]
        is_identical = comparison.closeness in (Closeness.IDENTICAL, Closeness.UNCHANGED)
        return result.with_causes(causes, Verdict.IDENTICAL if is_identical else Verdict.VALID)


def _joined(by_config: list[tuple[str, Flaw]], by_original: list[tuple[str, Flaw]]) -> list[tuple[str, Flaw]]:
    """The original knows better what is missing. But a layer or an expert that is absent as a whole is named once."""
    theirs = [common_name(name) for name, _ in by_original]
    wholes = {common_name(name): (name, flaw) for name, flaw in by_config if name.rpartition(".")[2].isdigit()}
    parts = (each for each, name in zip(by_original, theirs, strict=True) if wholes.keys().isdisjoint(_ancestors(name)))
    return [*wholes.values(), *parts]


def _ancestors(name: str) -> list[str]:
    words = name.split(".")
    return [".".join(words[:length]) for length in range(1, len(words))]
