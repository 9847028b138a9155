"""Comparison, judging, diagnosis and the command line. The names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .assertions import assert_conforms, assert_gemm_conforms, assert_same_bits, case_ids

__all__ = ["assert_conforms", "assert_gemm_conforms", "assert_same_bits", "case_ids"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that `samebits --help` and pytest start without torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".assertions", __name__), name)
