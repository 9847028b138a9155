"""The table of recipe families: their options, and the facts that generic code asks for in place of their names.

A new option must be `quiet`, and a new value of an old option goes in `on_request`. Then no recipe text, test id or
recording that users hold changes its meaning.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ..errors import UsageError, choose
from .codebooks import CODEBOOKS
from .formats import E4M3, E8M0, Format

Chosen = Mapping[str, str]
"""A value for each of some options."""

LARGEST_CODEBOOK_BLOCK = 65536
FOUR_OVER_SIX = ("mse", "mae", "absmax")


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
    """Whether the input's rows are split among experts."""
    selection: tuple[str, ...] = ("",)
    """The options that `--recipe all` tries. In each text, one that is left out stands for all its values."""


def _usual_bound(chosen: Chosen) -> str:
    return "256" if chosen["rule"] in FOUR_OVER_SIX else "448"


def _usual_codebook_block(chosen: Chosen) -> str:
    return "64" if CODEBOOKS[chosen["map"]].bits == 4 else "4096"


def _codebook_block(typed: str) -> str:
    if typed.isascii() and typed.isdigit() and 1 <= int(typed) <= LARGEST_CODEBOOK_BLOCK:
        return str(int(typed))
    raise UsageError(f"codebook block must be a whole number from 1 to {LARGEST_CODEBOOK_BLOCK}, not {typed!r}")


_NVFP4 = Scheme("nvfp4", E4M3, two_level=True)
_MX = Scheme("mx", E8M0)
_FP8 = Scheme("fp8")
_CODEBOOK = Scheme("codebook", flat=True)

_FLAG = ("false", "true")
_MX_RULE = Option(("floor", "rceil", "ceil", "even"))

RECIPE_FAMILIES = {
    "nvfp4": Family(
        _NVFP4,
        {
            "rule": Option(("static6", "static4", *FOUR_OVER_SIX)),
            "block": Option(("1x16", "16x16"), reshapes=True),
            "bound": Option(("448", "256"), default=_usual_bound, quiet=True),
        },
        {"element": "e2m1"},
    ),
    "mxfp4": Family(_MX, {"rule": _MX_RULE}, {"element": "e2m1", "block": "1x32"}),
    "mxfp6": Family(_MX, {"rule": _MX_RULE, "element": Option(("e2m3", "e3m2"))}, {"block": "1x32"}),
    "mxfp8": Family(_MX, {"rule": _MX_RULE, "element": Option(("e4m3", "e5m2"))}, {"block": "1x32"}),
    "fp8": Family(
        _FP8,
        {
            "block": Option(("1x128", "128x128", "128x1", "tensor"), reshapes=True),
            "pow2": Option(_FLAG),
            "element": Option(("e4m3", "e5m2")),
        },
    ),
    "fp8-experts": Family(_FP8, {"pow2": Option(_FLAG)}, {"element": "e4m3", "block": "128x1"}, by_expert=True),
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
