"""The catalogue of cause ids. Users write them in known differences, so none is ever renamed or removed.

Reports and docs/causes.md are made from this, and a test holds every id that the code can give against it.
"""

from .arithmetic import DECODERS, DEFECTS, PATTERNS, TENSOR_LEVEL
from .checkpoints import CHECKPOINTS
from .dialects import DIALECTS
from .entries import CauseEntry
from .fused import NOISE, TRANSFORMS
from .gemms import GEMM_DIALECTS, GEMM_FAULTS
from .places import CALLS, LAYOUTS, SURROUNDINGS
from .unexplained import FAILURES, UNEXPLAINED

CAUSE_GROUPS = (
    DEFECTS,
    TENSOR_LEVEL,
    PATTERNS,
    LAYOUTS,
    SURROUNDINGS,
    CALLS,
    TRANSFORMS,
    NOISE,
    DECODERS,
    DIALECTS,
    GEMM_FAULTS,
    GEMM_DIALECTS,
    CHECKPOINTS,
    UNEXPLAINED,
    FAILURES,
)
CAUSES = {cause: entry for group in CAUSE_GROUPS for cause, entry in group.entries.items()}

MAY_BE_MEANT = frozenset(
    {
        *("nibble-order", "transposed-codes", "swizzled-scales", "unswizzled-scales", "transposed-scales"),
        *("inverse-scales", "unsigned-codes", "other-recipe", "undeclared-form", "output-form"),
    }
)
"""A user's kernel may be sound under these, and only need an option or another recipe."""

_FROM_A_LATER_RELEASE = CauseEntry(
    "This release does not know the cause.", "Upgrade samebits to read about this cause."
)


def under_variation(cause: str, variation: str | None) -> str:
    """The id of a failure that shows in a call variation."""
    return f"{cause}-on-{variation}" if variation else cause


def without_variation(cause: str) -> str:
    return cause.partition("-on-")[0]


def entry_for(cause: str) -> CauseEntry:
    return CAUSES.get(without_variation(cause), _FROM_A_LATER_RELEASE)
