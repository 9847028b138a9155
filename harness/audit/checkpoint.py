"""A quantized model: its folder, read by its format."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ...backends.errors import UsageError
from ...reports.model import Verdict
from .configuration import Configuration
from .flaws import Flaw, Unreadable
from .folder import Folder, Module
from .formats import reader_for
from .names import layer_and_kind, parent_of
from .stored import FLOATS
from .weights import Scheme, Weight

CACHE_SCALES = ("k_scale", "v_scale", "q_scale", "prob_scale")
_ANYWHERE = ("bias", "input_scale", "pre_quant_scale", "output_scale", "k_bias", "v_bias", *CACHE_SCALES)
_BUFFERS = ("BOOL", "I64")
_FOREIGN_ROLES = ("qweight", "qzeros", "SCB")


@dataclass(frozen=True)
class Reading:
    """What a module's tensors make up. It has no weights if it is not quantized, or cannot be read."""

    scheme: Scheme | None = None
    weights: tuple[Weight, ...] = ()
    flaws: tuple[Flaw, ...] = ()


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.folder = Folder(path)
        self.reader = reader_for(self.folder)
        self.modules = self.folder.modules
        self.layers: dict[str, list[Module]] = defaultdict(list)
        self.children: dict[str, list[str]] = defaultdict(list)
        for name, module in self.modules.items():
            self.layers[layer_and_kind(name)[0]].append(module)
            self.children[parent_of(name)].append(name)
        if not any(module.is_quantized or module.has_weight_scales for module in self.modules.values()):
            raise UsageError(f"{path}: its config is that of {self.reader.name}, and none of its weights is quantized")
        self._configuration = Configuration(self.reader)
        self._readings: dict[str, Reading] = {}

    def read(self, module: Module) -> Reading:
        if module.name not in self._readings:
            self._readings[module.name] = self._read(module)
        return self._readings[module.name]

    def _read(self, module: Module) -> Reading:
        if not module.is_quantized:
            flaws = list(self._configuration.flaws_of_plain(module)) or _not_understood(_odd_in_plain(module))
            return Reading(flaws=tuple(flaws))
        scheme = self.reader.scheme_of(module)
        flaws = list(self._configuration.flaws_of_quantized(module, scheme))
        if scheme is None:
            return Reading(flaws=tuple(flaws))
        try:
            weights = self.reader.weights(module, scheme)
        except Unreadable as unreadable:
            return Reading(scheme, flaws=(*flaws, *unreadable.flaws))
        known = {scheme.codes.role, scheme.scales.role, scheme.second_level, scheme.input_scale}
        unknown = [role for role in module.tensors if role not in {*known, *scheme.extras, *_ANYWHERE}]
        scheme = replace(scheme, recipe=weights[0].scheme.recipe)
        return Reading(scheme, tuple(weights), (*flaws, *_not_understood(unknown)))


def _odd_in_plain(module: Module) -> Iterator[str]:
    """Any model may have integers, such as position ids and masks."""
    for role, stored in module.tensors.items():
        is_buffer = stored.dtype in _BUFFERS or "mask" in role or role.endswith(("bias", "_ids", "_zero_point"))
        is_foreign = role in _FOREIGN_ROLES or role.startswith("weight_scale")
        if is_foreign or (stored.dtype not in FLOATS and not is_buffer and len(stored.shape) > 1):
            yield role


def _not_understood(roles: Iterable[str]) -> list[Flaw]:
    named = " and ".join(roles)
    return [Flaw("not-understood", f"its format gives no meaning to {named}", Verdict.ERROR)] if named else []
