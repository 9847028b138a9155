"""Whether a weight is its original rounded to nearest: bit for bit a library's, valid, or nearest under its scales."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...backends import reference, registry
from ...backends.reference.arithmetic import NeedsGpu
from ...backends.reference.knobs import Dialect
from ...backends.reference.libraries import dialect_from
from ...backends.spec.quantized import Quantized
from ...backends.spec.recipes import Recipe
from ...reports.model import Step
from ..judge import judge
from ..judge.evidence import Evidence
from ..judge.rules import interval_of, neighbours_of
from .weights import Part

FLOAT32_STEPS = 2**-20
NARROW_STEPS = 2**-7
"""Two roundings to bf16, of a scale and of a quotient."""


@dataclass(frozen=True)
class Claim:
    """A step that every part so far has reached."""

    step: Step
    detail: str
    recipe: Recipe | None = None
    dialect: Dialect | None = None

    def holds_for(self, part: Part) -> bool:
        if self.recipe is None:
            return not is_off(part, FLOAT32_STEPS if self.step is Step.NEAREST else NARROW_STEPS).any()
        task = replace(part.task, recipe=self.recipe)
        if self.dialect is None:
            return judge(task, _with_narrow_scales(part)).valid
        try:
            made = reference.quantize(task, self.dialect)
        except NeedsGpu:  # The dialect has an approximate instruction.
            return False
        scales = made.scales if self.recipe.scale_format else made.scales.to(part.weight.scale_dtype).float()
        same_points = made.zero_points is None or bool((made.zero_points == part.output.zero_points).all())
        return same_points and torch.equal(scales, part.output.scales) and torch.equal(made.codes, part.output.codes)


def claims_for(part: Part, producers: Sequence[str]) -> Iterator[Claim]:
    """From the strongest. A config does not say by which rule the scales were made, so each is tried."""
    recipe = part.task.recipe
    if part.weight.scale_slack(part.rows) is None:
        rules = [recipe, *(each for each in recipe.siblings() if each.get("rule") != recipe.get("rule"))]
        tables = registry.library_dialects()
        named = [
            (f"the dialect of {name}", dialect_from(tables[name], recipe, device))
            for name in producers
            for device in ("cpu", "cuda")
        ]
        named.append(("the reference", {}))
        for position, (name, dialect) in enumerate(named):
            if all(dialect != earlier for _, earlier in named[:position]):
                yield Claim(Step.IDENTICAL, f"identical to {name}", recipe, dialect)
        for rule in rules:
            yield Claim(Step.VALID, "valid" + (f" under rule={rule['rule']}" if rule.get("rule") else ""), rule)
        yield Claim(Step.NEAREST, "nearest under its stored scales")
    else:
        yield Claim(Step.NEAREST, "nearest under its scales before they were nested")
    yield Claim(Step.NARROW, "nearest under its stored scales, in 16-bit arithmetic")


def is_off(part: Part, allowance: float, beyond_neighbours: bool = False) -> Tensor:
    """Which codes are not the nearest under the stored scales, one block per row."""
    whole = Evidence.of(part.task, _as_it_was_encoded(part))
    ends_of = neighbours_of if beyond_neighbours else interval_of
    marks = []
    for evidence in (whole[rows] for rows in whole.chunks()):
        low, high = ends_of(evidence.recipe.element, evidence.codes)
        scaled = evidence.scaled
        size = scaled.abs() if evidence.zero_points is None else scaled.abs() + evidence.zero_points[:, None].abs()
        margin = allowance * size
        marks.append(((scaled + margin < low) | (scaled - margin > high)) & (evidence.units != 0))
    return torch.cat(marks)


def _as_it_was_encoded(part: Part) -> Quantized:
    slack = part.weight.scale_slack(part.rows)
    if slack is None:
        return part.output
    stored, true = part.output.scales, part.expected.scales
    return replace(part.output, scales=torch.where((stored - true).abs() <= slack + 2**-20 * true, true, stored))


def _with_narrow_scales(part: Part) -> Quantized:
    dtype = part.weight.scale_dtype
    return replace(part.output, narrow_scales=part.output.scales.to(dtype)) if dtype.itemsize == 2 else part.output
