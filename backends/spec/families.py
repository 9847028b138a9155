"""The table of recipe families: their options, and the facts that generic code asks for in place of their names.

A new option must be `quiet`, and a new value of an old option goes in `on_request`. Then no recipe text, test id or
recording that users hold changes its meaning.
"""

import re
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ..errors import UsageError, choose
from .codebooks import CODEBOOKS
from .formats import E4M3, E8M0, INTEGERS, MINIFLOATS, Format
from .transforms import TRANSFORMS
from .transforms.hadamard import LONGEST_RUN

Chosen = Mapping[str, str]
"""A value for each of some options."""

LARGEST_CODEBOOK_BLOCK = 65536
FOUR_OVER_SIX = ("mse", "mae", "absmax")
_LONGEST_SIDE = 4096
_LARGEST_TILE = 65536


@dataclass(frozen=True)
class Scheme:
    """A way to compute scales. Each has a module in the reference and one in the judge."""

    name: str
    scale_format: Format | None = None
    """None where scales are float32."""
    two_level: bool = False
    """Whether a scale for the whole tensor multiplies the blocks' scales."""
    flat: bool = False
    """Whether blocks run over the flattened tensor."""


@dataclass(frozen=True)
class Option:
    values: tuple[str, ...]
    """What the option stands for when it is left out. The first is the default, unless `default` is given."""
    on_request: tuple[str, ...] = ()
    """More values, which are tried only where they are named."""
    default: Callable[[Chosen], str] | None = None
    """From the options that come before this one."""
    parse: Callable[[str], str] | None = None
    """For an option that takes values beyond those listed."""
    quiet: bool = False
    """At its default it is not printed, and leaving it out means the default."""
    reshapes: bool = False
    """Whether it changes the shapes of the output."""

    @property
    def listed(self) -> tuple[str, ...]:
        return (*self.values, *self.on_request)

    def default_after(self, chosen: Chosen) -> str:
        return self.default(chosen) if self.default else self.values[0]

    def read(self, typed: str, what: str) -> str:
        return self.parse(typed) if self.parse else choose(typed, self.listed, what)


@dataclass(frozen=True)
class Family:
    scheme: Scheme
    options: Mapping[str, Option]
    fixed: Chosen = field(default_factory=dict)
    by_expert: bool = False
    """Whether each expert's rows come out as a transposed tensor of their own."""
    selection: tuple[str, ...] = ("",)
    """The options that `--recipe all` tries. In each text, one that is left out stands for all its values."""


def conflict_in(chosen: Chosen) -> str | None:
    """Why these values do not go together, if they do not."""
    if chosen.get("scale") == "row" and chosen["block"] != "1x16":
        return "scale=row needs block=1x16, since a taller block would lie under several rows' scales"
    if chosen.get("experts") == "offsets" and chosen["block"] == "column":
        return "block=column needs experts of equal height: use experts=masked"
    if "pow2" in chosen and "bound" in chosen and float(chosen["bound"]) > MINIFLOATS[chosen["element"]].largest:
        return f"bound={chosen['bound']} is beyond the largest {chosen['element']} value, {_largest_element(chosen)}"
    by_column = chosen["block"] == "column" or chosen["block"].endswith("x1")
    if chosen.get("before") == "hadamard" and by_column and chosen["experts"] != "none":
        return "before=hadamard down the columns would mix an expert's live rows with its idle ones"
    if chosen.get("before") == "hadamard" and chosen["block"] not in ("row", "column") and not _has_runs(chosen):
        return f"before=hadamard needs blocks whose length is a power of two, up to {LONGEST_RUN}"
    return None


def _has_runs(chosen: Chosen) -> bool:
    rows, _, columns = chosen["block"].partition("x")
    return bool(columns) and is_a_run(int(rows if columns == "1" else columns))


def is_a_run(length: int) -> bool:
    return length.bit_count() == 1 and length <= LONGEST_RUN


def _usual_bound(chosen: Chosen) -> str:
    return "256" if chosen["rule"] in FOUR_OVER_SIX else "448"


def _largest_element(chosen: Chosen) -> str:
    return f"{MINIFLOATS[chosen['element']].largest:g}"


def _fp8_bound(typed: str) -> str:
    if re.fullmatch(r"\d{1,5}(\.0*)?", typed, re.ASCII) and float(typed) >= 1:
        return f"{float(typed):g}"
    raise UsageError(f"fp8 bound must be a whole number from 1 to the format's largest, as in 224, not {typed!r}")


def _any_block(typed: str) -> str:
    tile = re.fullmatch(r"(\d{1,9})x(\d{1,9})", typed.lower(), re.ASCII)
    if not tile:
        return choose(typed, ("row", "column", "tensor", "1x128", "128x128", "128x1"), "block")
    rows, columns = int(tile[1]), int(tile[2])
    if max(rows, columns) > _LONGEST_SIDE or not 1 < rows * columns <= _LARGEST_TILE:
        limits = f"2 to {_LARGEST_TILE:,} elements, and sides of at most {_LONGEST_SIDE:,}"
        raise UsageError(f"a block has {limits}, not {typed}; for a whole axis write block=row or block=column")
    return f"{rows}x{columns}"


def _usual_codebook_block(chosen: Chosen) -> str:
    return "64" if CODEBOOKS[chosen["map"]].bits == 4 else "4096"


def _codebook_block(typed: str) -> str:
    if typed.isascii() and typed.isdigit() and 1 <= int(typed) <= LARGEST_CODEBOOK_BLOCK:
        return str(int(typed))
    raise UsageError(f"codebook block must be a whole number from 1 to {LARGEST_CODEBOOK_BLOCK}, not {typed!r}")


_NVFP4 = Scheme("nvfp4", E4M3, two_level=True)
_MX = Scheme("mx", E8M0)
_FP8 = Scheme("fp8")
_INTEGER = Scheme("integer")
_CODEBOOK = Scheme("codebook", flat=True)

_FLAG = ("false", "true")
_EXPERTS = Option(("none", "masked", "offsets"), quiet=True, reshapes=True)
_FLOAT_SCALE = Option(("dynamic", "given"), quiet=True)
_BEFORE = Option(("none", *TRANSFORMS), quiet=True, reshapes=True)
_FUSED = {"before": _BEFORE, "rounding": Option(("nearest", "stochastic"), quiet=True)}
_MX_RULE = Option(("floor", "rceil", "ceil", "even"))
_MX_SHAPE = {"block": Option(("1x32", "32x1"), quiet=True, reshapes=True), "experts": _EXPERTS, **_FUSED}
_INTEGER_OPTIONS = {
    "rule": Option(("absmax", "centered", "minmax"), quiet=True),
    "block": Option(("row", "column", "tensor"), parse=_any_block, quiet=True, reshapes=True),
    "scale": _FLOAT_SCALE,
    "experts": _EXPERTS,
    "before": _BEFORE,
}

RECIPE_FAMILIES = {
    "nvfp4": Family(
        _NVFP4,
        {
            "rule": Option(("static6", "static4", *FOUR_OVER_SIX)),
            "block": Option(("1x16", "16x16"), on_request=("16x1",), reshapes=True),
            "bound": Option(("448", "256"), default=_usual_bound, quiet=True),
            "scale": Option(("dynamic", "given", "none", "row"), quiet=True),
            "experts": _EXPERTS,
            **_FUSED,
        },
        {"element": "e2m1"},
        selection=(
            "",
            "rule=static6,block=16x1",
            "rule=static6,block=1x16,scale=given",
            "rule=static6,block=1x16,scale=none",
            "rule=static6,block=1x16,scale=row",
            "rule=static6,block=1x16,scale=given,experts=masked",
            "rule=static6,block=16x1,before=hadamard",
            "rule=static6,block=1x16,rounding=stochastic",
        ),
    ),
    "mxfp4": Family(_MX, {"rule": _MX_RULE, **_MX_SHAPE}, {"element": "e2m1"}),
    "mxfp6": Family(_MX, {"rule": _MX_RULE, "element": Option(("e2m3", "e3m2")), **_MX_SHAPE}),
    "mxfp8": Family(
        _MX,
        {"rule": _MX_RULE, "element": Option(("e4m3", "e5m2")), **_MX_SHAPE},
        selection=("", "rule=rceil,element=e4m3,block=32x1"),
    ),
    "fp8": Family(
        _FP8,
        {
            "block": Option(("1x128", "128x128", "128x1", "tensor"), parse=_any_block, reshapes=True),
            "pow2": Option(_FLAG),
            "element": Option(("e4m3", "e5m2"), on_request=("e4m3fnuz", "e5m2fnuz")),
            "bound": Option((), default=_largest_element, parse=_fp8_bound, quiet=True),
            "scale": _FLOAT_SCALE,
            "experts": _EXPERTS,
            **_FUSED,
        },
        selection=(
            "",
            "block=row,pow2=false,element=e4m3",
            "block=row,pow2=false,element=e4m3fnuz",
            "block=column,pow2=false,element=e4m3",
            "block=1x64,pow2=false,element=e4m3",
            "block=tensor,pow2=false,element=e4m3,scale=given",
            "block=row,pow2=false,element=e4m3,scale=given",
            "block=1x128,pow2=false,element=e4m3,before=silu-mul",
            "block=1x128,pow2=true,element=e4m3,experts=masked,before=silu-mul",
            "block=row,pow2=false,element=e4m3,before=rmsnorm",
        ),
    ),
    "fp8-experts": Family(_FP8, {"pow2": Option(_FLAG)}, {"element": "e4m3", "block": "128x1"}, by_expert=True),
    "int8": Family(
        _INTEGER,
        _INTEGER_OPTIONS,
        {"element": "int8"},
        selection=("", "block=1x128", "rule=centered", "rule=minmax", "block=tensor,scale=given"),
    ),
    "int4": Family(
        _INTEGER,
        _INTEGER_OPTIONS,
        {"element": "int4"},
        selection=("rule=centered,block=1x128", "rule=minmax,block=1x128"),
    ),
    "codebook": Family(
        _CODEBOOK,
        {
            "map": Option(tuple(CODEBOOKS)),
            "block": Option(
                tuple(str(2**power) for power in range(5, 13)),
                default=_usual_codebook_block,
                parse=_codebook_block,
                reshapes=True,
            ),
            "nested": Option(_FLAG, reshapes=True),
        },
        selection=(
            "block=4096,nested=false",
            "map=dynamic,nested=false",
            "map=nf4,nested=false",
            "map=fp4,block=64",
            "map=nf4,block=64",
            "map=dynamic,block=256",
        ),
    ),
}

STORED_FAMILIES = ChainMap(
    RECIPE_FAMILIES, {name: Family(_INTEGER, _INTEGER_OPTIONS, {"element": name}) for name in INTEGERS}
)
"""With the integers of other widths, which checkpoints hold. No backend makes those, so no recipe's text names them."""
