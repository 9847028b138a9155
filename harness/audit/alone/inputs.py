"""How large a weight's inputs can be, by the norm and the weights before it. No activation is computed."""

import math
from typing import NamedTuple

from torch import Tensor

from ..checkpoint import Checkpoint
from ..files.names import last_word, sibling


class Bounds(NamedTuple):
    """Calibration on any text finds an amax between these."""

    least: float = 0.0
    greatest: float = math.inf


def bounds_of_input(name: str, checkpoint: Checkpoint) -> Bounds:
    """The least lies far below what calibration finds, to leave room for models with larger outliers than SmolLM2."""
    # An expert that calibration never reached has a placeholder.
    if "experts" in name or name not in checkpoint.modules or checkpoint.reader.rotations:
        return Bounds()
    if (gain := _gain_before(name, checkpoint)) is not None:
        # A norm makes vectors of n elements whose RMS is 1, so their amax lies between 1 and the root of n.
        bias = checkpoint.modules[checkpoint.wiring.norm_before(name) or name].tensors.get("bias")
        greatest = float(gain.max()) * math.sqrt(len(gain)) + (float(bias.read().abs().max()) if bias else 0.0)
        return Bounds(float(gain.median()) / 4, greatest or math.inf)
    if checkpoint.reader.input_factors(name):
        return Bounds()
    if last_word(name) == "o_proj":  # Attention takes means of the values.
        values = _of_output(sibling(name, "v_proj"), checkpoint)
        return Bounds(values.least / 16, values.greatest)
    if last_word(name) == "down_proj":
        gate, up = (_of_output(sibling(name, word), checkpoint) for word in ("gate_proj", "up_proj"))
        return Bounds(gate.least * up.least / 32)
    return Bounds()


def _of_output(name: str, checkpoint: Checkpoint) -> Bounds:
    """The usual size of a weight's outputs, and the greatest, going by a few of its rows."""
    gain = _gain_before(name, checkpoint) if name in checkpoint.modules else None
    matrices = checkpoint.matrices(name) if gain is not None else ()
    if gain is None or not matrices or matrices[0].shape[1] != len(gain) or "bias" in checkpoint.modules[name].tensors:
        return Bounds()
    rows = matrices[0].values(next(matrices[0].runs(2**14))) * gain
    usual = float(rows.square().mean(dim=0).median().sqrt()) * math.sqrt(len(gain))
    greatest = float(rows.norm(dim=1).max()) * math.sqrt(len(gain))
    return Bounds(usual, greatest) if 0 < greatest < math.inf else Bounds()


def _gain_before(name: str, checkpoint: Checkpoint) -> Tensor | None:
    norm = checkpoint.wiring.norm_before(name)
    gain = checkpoint.folder.gain_of(norm) if norm else None
    found = checkpoint.reader.input_factors(name)
    if gain is None or not found:
        return None if gain is None else gain.abs()
    return (gain * found.factors).abs() if len(found.factors) == len(gain) else None
