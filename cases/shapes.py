"""The shapes at which a recipe is tried: the usual one, awkward ones, and those that models have."""

import math

from ..backends.spec import Recipe
from ..backends.spec.grid import round_up
from ..backends.spec.recipes import Blocking

_USUAL_SHAPES = {Blocking(128, 128): (512, 384), Blocking(128, 1): (256, 128), Blocking(1, 128): (128, 384)}

# Tokens and widths, in the order in which a slow kernel gets them. Kernels change their configuration at powers of two,
# so most lie just beyond one. Others are whole tiles, on which many kernels insist.
_MODEL_SHAPES = (
    ("activations", (1, 7168)),
    ("gradients", (16, 2048)),
    ("small-gradients", (8, 2048)),
    ("weights", (33, 2048)),
    ("activations", (1, 28672)),
    ("activations", (3, 14336)),
    ("weights", (10, 2880)),
    ("activations", (2, 3, 4096)),
    ("activations", (65, 4096)),
    ("gradients", (128, 2048)),
    ("small-gradients", (128, 2048)),
    ("activations", (17, 18432)),
    ("weights", (130, 5120)),
    ("activations", (4100, 2048)),
    ("activations", (80, 28672)),
    ("weights", (256, 7168)),
    ("activations", (1030, 2048)),
    ("weights", (128, 14336)),
    ("activations", (520, 8192)),
    ("weights", (384, 11008)),
    ("weights", (512, 18432)),
    ("activations", (4096, 4096)),
    ("activations", (8320, 2048)),
)
_MODEL_SHAPES_ON_A_GPU = (
    ("gradients", (2048, 7168)),
    ("activations", (16400, 3072)),
    ("weights", (4096, 28672)),
    ("activations", (65664, 2048)),
)
# Experts, the capacity of each, and widths.
_MASKED_SHAPES = (
    ("activations", (8, 1, 7168)),
    ("gradients", (4, 8, 2048)),
    ("small-gradients", (4, 4, 2048)),
    ("weights", (264, 2, 256)),
    ("activations", (4, 4, 28672)),
    ("activations", (2, 1152, 2048)),
    ("activations", (256, 4, 2048)),
    ("weights", (8, 128, 4096)),
    ("activations", (520, 4, 2048)),
    ("weights", (256, 128, 512)),
)
_MASKED_SHAPES_ON_A_GPU = (("activations", (256, 128, 2048)), ("activations", (8, 1024, 7168)))
_MANY_ROUTED_ROWS = ("weights", (2**15 + 160, 128))
"""A prefill's tokens, each sent to eight experts. Their offsets do not fit 16 bits."""


def usual_shape(recipe: Recipe) -> tuple[int, int]:
    """Multiples of 128, which every kernel takes, with enough blocks for a family to show its variety."""
    if recipe.blocking.flat:
        return 128, max(256, recipe.blocking.size // 512 * 128)
    if recipe.blocking in _USUAL_SHAPES:
        return _USUAL_SHAPES[recipe.blocking]
    rows, columns = recipe.blocking.rows, recipe.blocking.columns
    return round_up(max(128, 2 * rows), rows), round_up(max(256, 2 * columns), columns)


def unusual_shapes(recipe: Recipe) -> list[tuple[int, ...]]:
    """Odd, ragged, empty, one row, 3-D, past common tile sizes, tall, wide and 1-D."""
    rows, columns = recipe.blocking.rows, recipe.blocking.columns
    if recipe.by_expert:
        return [(384, 233), (128, 1), (0, 128), (128, 0), (640, 260), (2176, 16), (128, 1154)]
    width = 128 if recipe.blocking.flat or rows == 128 or columns == 1 else columns
    return [
        (3 * rows, 5 * width),
        (37, 201),
        (0, 128),
        (1, 3 * width),
        (2, 3 * rows, 2 * width),
        (384, 128) if rows < 128 else (640, 128),
        (257, 9 * width),
        (4096 + rows, width),
        (max(rows, 2), (2**16 if rows == 1 else 2**11) + width),
        (128, 0),
        (1, 1),
        (2 * width,),
    ]


def padded_shapes(recipe: Recipe) -> list[tuple[int, int]]:
    """Whole blocks in both directions, which the strictest kernels insist on, that do not fill a tile of scales."""
    return [(64, 96), (48, 80), (96, 192)] if recipe.scale_format else []


def model_shapes(recipe: Recipe, gpu: bool) -> list[tuple[str, tuple[int, ...]]]:
    """Each with the case family that fills it."""
    usual, larger = _MODEL_SHAPES, _MODEL_SHAPES_ON_A_GPU
    if recipe.experts == "masked":
        usual, larger = _MASKED_SHAPES, _MASKED_SHAPES_ON_A_GPU
    elif recipe.experts == "offsets":
        usual = (*usual[:8], _MANY_ROUTED_ROWS, *usual[8:])
    return [
        (family, _in_whole_blocks(shape, recipe))
        for family, shape in ((*usual, *larger) if gpu else usual)
        if recipe.blocking.flat or shape[-1] % (recipe.block[1] or 1) == 0
    ]


def _in_whole_blocks(shape: tuple[int, ...], recipe: Recipe) -> tuple[int, ...]:
    """Rows only. Where a block spans several, the leading axes become one, unless they are experts."""
    step = 1 if recipe.blocking.whole_column else recipe.blocking.rows
    if recipe.experts == "masked":
        return shape[0], round_up(shape[1], step), shape[2]
    return shape if step == 1 else (round_up(math.prod(shape[:-1]), step), shape[-1])
