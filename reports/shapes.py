"""Finds the simplest rule on M, N and K that parts the cases in which a GEMM's fault shows from the others."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, product
from typing import NamedTuple

from .model import Result

Shape = tuple[int, ...]

AXES = "MNK"
_POWERS = tuple(2**power for power in range(1, 11))
_MOST_CLAUSES = 3
_WORTH_A_CLAUSE = 2
"""A clause must rule out more cases than this, or it may fit by chance."""
_NEXT_TO = 9 / 8
"""Where a passing length and a failing one are further apart than this, nothing is claimed of those between them."""


class _Clause(NamedTuple):
    words: str
    holds: Callable[[Shape], bool]


class ShapeRule(NamedTuple):
    clauses: list[str]
    """All hold wherever the fault shows."""
    exceptions: int
    """How many of the other cases they hold for too."""


def shape_of(result: Result) -> Shape:
    return tuple(map(int, result.case.split("/")[1].split("x")))


def experts_of(result: Result) -> int:
    found = re.search(r"/tokens=([\d+]+)(?:x(\d+))?", result.case)
    return len(found[1].split("+")) * int(found[2] or 1) if found else 0


def rule_for(failing: Sequence[Shape], passing: Sequence[Shape]) -> ShapeRule:
    clauses = [clause for clause in _clauses(failing, passing) if all(map(clause.holds, failing))]
    spared = {
        clause.words: {number for number, shape in enumerate(passing) if clause.holds(shape)} for clause in clauses
    }
    everything = set(range(len(passing)))
    rules = (
        ShapeRule(list(chosen), len(everything.intersection(*(spared[words] for words in chosen))))
        for size in range(_MOST_CLAUSES + 1)
        for chosen in combinations(spared, size)
    )
    return min(rules, key=lambda rule: rule.exceptions + _WORTH_A_CLAUSE * len(rule.clauses))


def _blocks(length: int, width: int) -> int:
    return -(-length // width)


def _clauses(failing: Sequence[Shape], passing: Sequence[Shape]) -> Iterator[_Clause]:
    """Of two that fit equally well, the earlier is taken."""
    for one, other in combinations(range(3), 2):
        yield _Clause(
            f"{AXES[one]} equals {AXES[other]}", lambda shape, one=one, other=other: shape[one] == shape[other]
        )
    for axis, name in enumerate(AXES):
        least, most = min(shape[axis] for shape in failing), max(shape[axis] for shape in failing)
        if below := [shape[axis] for shape in passing if shape[axis] < least]:
            bound = f"above {max(below):,}" if least <= _NEXT_TO * max(below) else f"at least {least:,}"
            yield _Clause(f"{name} is {bound}", lambda shape, axis=axis, least=least: shape[axis] >= least)
        if most > 1:
            yield _Clause(f"{name} is at most {most:,}", lambda shape, axis=axis, most=most: shape[axis] <= most)
        if least == most:
            yield _Clause(f"{name} is {most:,}", lambda shape, axis=axis, most=most: shape[axis] == most)
    for axis, name in enumerate(AXES):
        for step in reversed(_POWERS):
            yield _Clause(
                f"{name} is no multiple of {step:,}", lambda shape, axis=axis, step=step: shape[axis] % step != 0
            )
    for width, step in product((128, 32, 16), (8, 4, 2)):
        words = f"the number of blocks of {width} along K is no multiple of {step}"
        yield _Clause(words, lambda shape, width=width, step=step: _blocks(shape[2], width) % step != 0)
    for axis, name in enumerate(AXES):
        for step in reversed(_POWERS[:8]):
            yield _Clause(
                f"{name} is a multiple of {step:,}", lambda shape, axis=axis, step=step: shape[axis] % step == 0
            )
    for axis, name in enumerate(AXES):
        for step in (192, 96, 48):
            yield _Clause(
                f"{name} is a multiple of {step}", lambda shape, axis=axis, step=step: shape[axis] % step == 0
            )
    words = "N and K make as many blocks of 128"
    yield _Clause(words, lambda shape: _blocks(shape[1], 128) == _blocks(shape[2], 128))
    fewest = min(map(_tiles, failing))
    yield _Clause(f"the result has at least {fewest:,} tiles of 128x128", lambda shape: _tiles(shape) >= fewest)


def _tiles(shape: Shape) -> int:
    return _blocks(shape[0], 128) * _blocks(shape[1], 128)
