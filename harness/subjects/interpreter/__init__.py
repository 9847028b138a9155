"""Triton's interpreter, made to compute what Hopper does. A sound kernel would otherwise be blamed for its faults.

The repairs hold during a backend's call and no longer. What cannot be repaired is declined, with the kernel's line.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

Returned = TypeVar("Returned")

INTERPRETER_REMARK = (
    "ran in Triton's interpreter, which samebits repairs to compute as Hopper does. Division and exp are more exact "
    "there than on a GPU, races do not show, and only the first autotuned configuration runs, so confirm the "
    "result on one"
)
NO_LAUNCH_REMARK = "launched no Triton kernel in the interpreter; if it has another path for a GPU, that was not tested"

_MODULE = "triton.runtime.interpreter"


class NotInterpreted(Exception):
    """The kernel needs a GPU, through no fault of its own."""


class OutOfBounds(Exception):
    """The kernel's own fault."""


class Interpretation(NamedTuple):
    launches: int
    declined: NotInterpreted | None


def interpreting(call: Callable[[], Returned], repairs: bool) -> tuple[Returned, Interpretation | None]:
    """What `call` returns, and what the repaired interpreter did meanwhile, if it is in use."""
    with np.errstate(all="ignore"):  # A GPU divides by zero without a word.
        if not repairs:
            return call(), None
        if _MODULE not in sys.modules:
            returned = call()
            if _MODULE not in sys.modules:
                return returned, None
            # It has imported its kernel only now, and so has run it without the repairs.
        from .launches import Launches, is_asked_for

        with Launches() as launches:
            returned = call()
        in_use = launches.count or is_asked_for()
        return returned, Interpretation(launches.count, launches.declined) if in_use else None
