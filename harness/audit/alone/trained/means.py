"""Weights whose mean training cannot move.

Negating a row of v and its column of o leaves the model as it was. So it is with q and k, and with up and down beside a
gate. Training therefore favours neither sign in them. It does in an embedding, and before a ReLU or a GELU.
"""

import re

from torch import Tensor

from ...checkpoint import Checkpoint
from ...files.names import fused_with, last_word, layer_and_kind
from ...flaws import Flaw
from .sample import RowSample
from .statistics import BEYOND_CHANCE, one_sidedness

_BALANCED = re.compile(r"([qkvo]|qkv|out|down|c)_proj|w?[qkvo]|w[23]|query|value|c_attn")
_FEWEST_COLUMNS = 128
_ROWS = 128
_UNEXPLAINED = 0.05
"""Of a row's RMS. Integers have one more code below zero than above, which shifts a weight by up to 0.01."""
_UNEXPLAINED_AT_FEW_LEVELS = 0.25
_CLEARLY = 4


def is_balanced(name: str, checkpoint: Checkpoint) -> bool:
    if last_word(name) == "up_proj":
        return all(each in checkpoint.modules for each in fused_with(name))
    return bool(_BALANCED.fullmatch(last_word(name)) and layer_and_kind(name)[0])


def shifted_mean(sample: RowSample) -> Flaw | None:
    weight = sample.weight
    if weight.shape[1] < _FEWEST_COLUMNS or one_sidedness(leans(sample)) < BEYOND_CHANCE / 2:
        return None
    if len(sample.rows) < _ROWS:
        sample = RowSample.of(weight, count=_ROWS)
    if one_sidedness(own := leans(sample)) < BEYOND_CHANCE:
        return None
    mean = float(own.mean())
    seen = f"the mean of a row is {mean:.2f} times its RMS, where training favours neither sign"
    others = ((float(leans(other).mean()), flaw) for other, flaw in sample.misread("stored-zero-point"))
    left, flaw = min(others, key=lambda each: abs(each[0]), default=(mean, None))
    if flaw and _CLEARLY * abs(left) < abs(mean):
        return Flaw(flaw.id, f"{weight.subject} {flaw.text}: {seen}, and {left:.2f} once that is undone")
    if abs(mean) < (_UNEXPLAINED if weight.bits > 3 and sample.uses_its_levels else _UNEXPLAINED_AT_FEW_LEVELS):
        return None
    has_one_sign = sample.values.min() >= 0 or sample.values.max() <= 0
    return Flaw(
        "shifted-mean", f"{weight.subject} {'signs are lost' if has_one_sign else 'values are shifted'}: {seen}"
    )


def leans(sample: RowSample) -> Tensor:
    """Each row's mean over its RMS."""
    values = sample.values
    return (values.sum(dim=1) / values.norm(dim=1) / values.shape[1] ** 0.5).nan_to_num(0, 0, 0)
