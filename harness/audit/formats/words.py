"""Integers in words of 32 bits under `qweight`, `qzeros` and `scales`, as GPTQ, AWQ and auto-round store them."""

from dataclasses import dataclass, replace
from typing import Self

from ....backends.native.layouts import PACKINGS, PLANES
from ....backends.native.storage import Storage
from ..files.config import Config
from ..weight import Slot, WeightFormat
from .base import ANY_FLOAT, UNSIGNED_WORDS, integers_for

GROUPS = Slot("g_idx", ("I32", "I64"))
_AWQ = Storage(PACKINGS["awq"], transposed_codes=True, unsigned=True)


@dataclass(frozen=True)
class IntegerScheme:
    """The settings that a config may give anew for some modules. The defaults are those of GPTQ's loaders."""

    bits: int = 0
    group_size: int = -1
    sym: bool = True
    desc_act: bool = False

    def updated(self, settings: Config) -> Self:
        """With those that `settings` states, under any of their names."""
        has_zero_points = settings.get("zero_point", bool)
        stated = {
            "bits": settings.first(("bits", "w_bit"), int),
            "group_size": settings.first(("group_size", "q_group_size"), int),
            "sym": settings.get("sym", bool) if has_zero_points is None else not has_zero_points,
            "desc_act": settings.get("desc_act", bool),
        }
        if (old := settings.get("w_bit", int)) not in (None, stated["bits"]):
            raise settings.broken("w_bit", f"is {old}, and bits is {stated['bits']}")
        scheme = replace(self, **{key: value for key, value in stated.items() if value is not None})
        if not scheme.bits:
            raise settings.broken("bits", "is missing")
        return scheme


def gptq_format(scheme: IntegerScheme, settings: Config, minus_one: bool, planes: bool = False) -> WeightFormat:
    """A word holds codes of one output. Under `minus_one`, the first convention, 1 is taken from each zero point."""
    storage = replace(UNSIGNED_WORDS, zero_point_offset=-int(minus_one), zero_points_wrap=True)
    if planes and scheme.bits in PLANES.widths:
        storage = replace(storage, packing=PLANES)
    needs = (GROUPS.role,) if scheme.desc_act and scheme.group_size != -1 else ()
    return replace(_format(scheme, settings, storage), transposed_codes=True, groups=GROUPS, needs=needs)


def awq_format(scheme: IntegerScheme, settings: Config) -> WeightFormat:
    """A word holds codes of one input."""
    if scheme.bits != 4:
        raise settings.unknown(f"AWQ's packing of {scheme.bits} bits", "that of 4")
    return _format(scheme, settings, _AWQ)


def is_by_auto_round(settings: Config) -> bool:
    return "autoround_version" in settings.values or "auto-round" in str(settings.values.get("provider"))


def _format(scheme: IntegerScheme, settings: Config, storage: Storage) -> WeightFormat:
    block = "row" if scheme.group_size == -1 else f"1x{scheme.group_size}"
    return WeightFormat(
        integers_for(scheme.bits, "centered" if scheme.sym else "minmax", block, settings),
        Slot("qweight", ("I32",)),
        Slot("scales", ANY_FLOAT),
        storage,
        transposed_scales=True,
        zero_points=Slot("qzeros", ("I32",)),
        signed_scales=scheme.sym and is_by_auto_round(settings),
        follows_a_rule=False,
    )
