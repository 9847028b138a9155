"""Triton's interpreter, made to compute what Hopper does. A sound kernel would otherwise be blamed for its faults.

The repairs hold during a backend's call and no longer. What cannot be repaired is declined, with the kernel's line.
"""

import sys
from collections.abc import Callable
from typing import TypeVar

import numpy as np

Returned = TypeVar("Returned")

INTERPRETER_REMARK = (
    "ran in Triton's interpreter, which samebits repairs to compute as Hopper does. Division and exp are more exact "
    "there than on a GPU, and races do not show, so confirm the result on one"
)

_MODULE = "triton.runtime.interpreter"


class NotInterpreted(Exception):
    """The kernel needs a GPU, through no fault of its own."""


def interpreting(call: Callable[[], Returned], repairs: bool) -> tuple[Returned, bool]:
    """What `call` returns, and whether it ran a kernel in the repaired interpreter."""
    with np.errstate(all="ignore"):  # A GPU divides by zero without a word.
        if not repairs:
            return call(), False
        if _MODULE not in sys.modules:
            returned = call()
            if _MODULE not in sys.modules:
                return returned, False
            # It has imported its kernel only now, and so has run it without the repairs.
        from .launches import Launches

        with Launches() as launches:
            return call(), launches.count > 0
