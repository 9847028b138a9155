"""Faults in the use of the caller's scales: the wrong blocks are right under other scales than their own."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ....backends.spec import Task
from ...judge import allowances
from ...judge.blocks import judge_blocks
from ...judge.evidence import Evidence
from .. import Attribution, Symptom, unless_among
from ..impact import sample_of

_Change = Callable[[Tensor], Tensor]
_LEAST_SHARE = 0.9
_MOST_EXPERTS = 64


def by_other_given_scales(symptom: Symptom) -> Iterator[Attribution]:
    task = symptom.task
    if not task.recipe.given:
        return
    right = sample_of((symptom.broken == 0).nonzero()[:, 0], task.grid.size)
    for found, change in _misuses(task):
        mended = _valid_under(symptom, change, symptom.wrong)
        if mended.double().mean() < (0.5 if found.id == symptom.expected else _LEAST_SHARE):
            continue
        # Had it been done to all the scales, the right blocks would bear it out too.
        if not len(right) or _valid_under(symptom, change, right).double().mean() >= _LEAST_SHARE:
            yield found.of(symptom.wrong, unless_among(symptom, symptom.wrong[mended]))
            return
    if task.experts > 1 and (task.recipe.two_level or task.recipe.per_tensor):
        shifts = [partial(torch.roll, shifts=shift) for shift in range(1, min(task.experts, _MOST_EXPERTS))]
        mended = torch.stack([_valid_under(symptom, shift, symptom.wrong) for shift in shifts]).any(dim=0)
        if mended.double().mean() >= _LEAST_SHARE:
            found = _misplaced(task, "rows are given the scale of another expert")
            yield found.of(symptom.wrong, unless_among(symptom, symptom.wrong[mended]))


def _misplaced(task: Task, text: str) -> Attribution:
    """Where offsets say which expert a row has, it is they that were misread."""
    if task.recipe.experts == "offsets":
        return Attribution("expert-offsets", text)
    return Attribution("given-scale", text if task.recipe.experts else text.replace("expert", "row"))


def _misuses(task: Task) -> Iterator[tuple[Attribution, _Change]]:
    """Each with what it does to the multipliers that decode."""
    text = "the given scale is taken the wrong way round: the one that encodes for the one that decodes"
    yield Attribution("inverse-scales", text), torch.reciprocal
    yield Attribution("given-scale", "the given scale is not applied"), torch.ones_like
    of_the_reciprocal = "narrowed-scale" if task.recipe.two_level else "narrowed-multiplier"
    for name, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
        text = f"codes are made with the given scale rounded to {name}"
        yield Attribution("narrowed-scale", text), lambda scales, dtype=dtype: scales.to(dtype).float()
        text = f"codes are made with the multiplier that encodes rounded to {name}"
        yield Attribution(of_the_reciprocal, text), lambda scales, dtype=dtype: 1 / (1 / scales).to(dtype).float()
    given = task.tensor_scale if task.recipe.two_level else task.scales
    if given is None or given.numel() == 1:
        return
    places: dict[str, _Change] = {
        "the first given scale is used for all": lambda scales: scales.flatten()[0].expand_as(scales),
        "the first expert's scales are used for all": lambda scales: scales[:1].expand_as(scales),
        "each row's first scale is used for all of it": lambda scales: scales[..., :1].expand_as(scales),
        "each given scale is taken from the place before": lambda scales: scales.roll(1),
        "each given scale is taken from the next place": lambda scales: scales.roll(-1),
        "the given scales are read transposed": lambda each: each.reshape(each.shape[-1], -1).T.reshape(each.shape),
    }
    for text, change in places.items():
        yield _misplaced(task, text), change


def _valid_under(symptom: Symptom, change: _Change, blocks: Tensor) -> Tensor:
    task = symptom.task
    output = symptom.output
    if task.tensor_scale is not None:
        decode = change(task.tensor_scale)
        task = replace(task, tensor_scale=decode, global_scale=decode.reciprocal())
        output = replace(output, tensor_scale=None, global_scale=None)
    elif task.scales is not None:
        scales = change(task.scales)
        task = replace(task, scales=scales)
        output = replace(output, scales=scales.reshape(task.scale_shape))
    seen = replace(Evidence.of(task, output)[blocks], withheld=frozenset([allowances.TINY_TENSOR]))
    return judge_blocks(seen) == 0
