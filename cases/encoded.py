"""Input for decoders that no quantizer would produce: every code under every scale."""

from dataclasses import replace

import torch

from ..backends import reference
from ..backends.native.bits import signed
from ..backends.spec import Quantized, Task
from ..backends.spec.formats import Integers


def every_code(task: Task) -> Quantized:
    """The reference's output with its codes, and its scale bytes if it has any, replaced by all their values."""
    recipe = task.recipe
    grid = task.grid
    quantized = reference.quantize(task, {})
    block = torch.arange(grid.count, device=task.x.device)[:, None]
    position = torch.arange(grid.size, device=task.x.device)
    codes = grid.join(((block // 256 * grid.size + block * 37 + position) % 2**recipe.element.bits).to(torch.uint8))
    if isinstance(recipe.element, Integers):
        codes = signed(codes, recipe.element.bits, unsigned=False)
    if recipe.scale_format is None:
        return replace(quantized, codes=codes).without_idle_rows(task)
    scales = (block % recipe.scale_format.magnitudes).to(torch.uint8).reshape(grid.scale_shape)
    return replace(quantized, codes=codes, scales=scales).without_idle_rows(task)
