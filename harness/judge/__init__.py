"""The judge: is one output, taken alone, a valid result of its recipe?

It works in float64, where the products of float32 inputs with codes and scales are exact, and it rounds nothing: it
looks up the interval that the stored code stands for and asks whether the input lies in it. It shares no rounding code
with the reference or with torch's narrow casts. Where float32 arithmetic or a floor that libraries use leaves room
for doubt, the output passes through one of the named `allowances`, because accusing a correct kernel is the worst
thing that the judge can do.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...backends.spec.quantized import Quantized
from ...backends.spec.recipes import Recipe
from ...backends.spec.task import Task
from . import allowances
from .allowances import Allowance
from .blocks import judge_and_count
from .nested import Layer, layers, offset_is_valid
from .schemes import rules_for


@dataclass(frozen=True, eq=False)
class JudgedLayer:
    layer: Layer
    broken: Tensor
    """The gravest `Rule` that each block breaks, or 0."""
    wrong: Tensor
    """The numbers of the blocks that break one."""
    allowed: Counter[Allowance]
    """How many blocks pass only through each allowance."""


@dataclass(frozen=True, eq=False)
class Judgement:
    stale_padding: Mapping[str, Tensor]
    """By field, the padding bytes that were not written."""
    wrong_amax: bool = False
    wrong_offset: bool = False
    layers: tuple[JudgedLayer, ...] = ()
    """Under a wrong offset, only the outer one."""

    @property
    def valid(self) -> bool:
        if self.stale_padding or self.wrong_amax or self.wrong_offset:
            return False
        return not any(len(judged.wrong) for judged in self.layers)


def judge(task: Task, output: Quantized) -> Judgement:
    stale = stale_padding(task.recipe, output)
    if not _amax_is_valid(task, output):
        # The blocks may have been made with that amax or with the true one.
        readings = [_judged(Layer(task, output)), _judged(Layer(task, replace(output, amax=None)))]
        usable = readings if 0 < float(output.fields()["amax"]) < math.inf else readings[1:]
        return Judgement(stale, wrong_amax=True, layers=(min(usable, key=lambda judged: len(judged.wrong)),))
    if not offset_is_valid(task, output):
        return Judgement(stale, wrong_offset=True, layers=(_judged(layers(task, output)[0]),))
    return Judgement(stale, layers=tuple(map(_judged, layers(task, output))))


def stale_padding(recipe: Recipe, output: Quantized) -> dict[str, Tensor]:
    """By field, the padding bytes that are neither zero nor what a block of zeros might get as its scale."""
    stale = {}
    for name, padding in output.padding.items():
        tidy = padding == 0
        if name == "scales":
            for byte in rules_for(recipe).tidy_padding:
                tidy |= padding == byte
        if not tidy.all():
            stale[name] = padding[~tidy]
    return stale


def _judged(layer: Layer) -> JudgedLayer:
    broken, allowed = judge_and_count(layer.evidence())
    return JudgedLayer(layer, broken, broken.nonzero()[:, 0], allowed)


def _amax_is_valid(task: Task, output: Quantized) -> bool:
    """Exact, or floored. Anything goes for an all-zero tensor if it is finite, and for non-finite input."""
    if output.amax is None:
        return True
    true, stored = torch.stack((task.amax.double(), output.amax.double())).tolist()
    if stored == true or not math.isfinite(true):
        return True
    if true == 0:
        return 0 < stored < math.inf
    if stored == 0:
        return true < allowances.SUBNORMAL_INPUT.limit
    return true < stored <= allowances.AMAX_FLOOR.limit
