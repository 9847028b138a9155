"""The judge and the reference against a quantizer that shares no code with them, for every scheme and block shape."""

import math
import random

import pytest
import scalar_reference as scalar
import torch
from support import task

from samebits.backends import Quantized, reference
from samebits.backends.spec.codebooks import CODEBOOKS
from samebits.backends.spec.families import RECIPE_FAMILIES
from samebits.harness.judge import judge

E2M1, E3M2, E4M3, E5M2 = map(scalar.minifloat, ("e2m1", "e3m2", "e4m3", "e5m2"))
FNUZ, INT4, INT8 = scalar.minifloat("e4m3fnuz"), scalar.integers(4), scalar.integers(8)
NF4 = scalar.table_of(CODEBOOKS["nf4"].values)  # test_formats.py holds the map against bitsandbytes' own.


def squares(differences):
    return sum(difference**2 for difference in differences)


# Each shape has several blocks, and short ones at its edges.
RECIPES = {
    "nvfp4": ((2, 3, 37), (1, 16), E2M1, scalar.nvfp4([6], 448)),
    "nvfp4:rule=static4,block=16x16": ((19, 35), (16, 16), E2M1, scalar.nvfp4([4], 448)),
    "nvfp4:rule=mse": ((5, 37), (1, 16), E2M1, scalar.nvfp4([6, 4], 256, squares)),
    "nvfp4:rule=mae,block=16x16": ((19, 35), (16, 16), E2M1, scalar.nvfp4([6, 4], 256, sum)),
    "nvfp4:rule=absmax": ((5, 37), (1, 16), E2M1, scalar.nvfp4([6, 4], 256, max)),
    "mxfp4:rule=floor": ((2, 3, 70), (1, 32), E2M1, scalar.mx(E2M1, "floor")),
    "mxfp4:rule=even": ((9, 70), (1, 32), E2M1, scalar.mx(E2M1, "even")),
    "mxfp6:rule=ceil,element=e3m2": ((3, 70), (1, 32), E3M2, scalar.mx(E3M2, "ceil")),
    "mxfp8:rule=rceil": ((3, 70), (1, 32), E4M3, scalar.mx(E4M3, "rceil")),
    "fp8": ((2, 140), (1, 128), E4M3, scalar.amax_over_largest(E4M3)),
    "fp8:block=128x1,pow2=true,element=e5m2": ((131, 2), (128, 1), E5M2, scalar.amax_over_largest(E5M2, True)),
    "fp8:block=128x128": ((131, 3), (128, 128), E4M3, scalar.amax_over_largest(E4M3)),
    "fp8:block=128x128,pow2=true": ((3, 131), (128, 128), E4M3, scalar.amax_over_largest(E4M3, True)),
    "fp8:block=tensor": ((2, 140), "tensor", E4M3, scalar.amax_over_largest(E4M3)),
    "fp8:block=row,element=e4m3fnuz,bound=224": ((3, 140), (1, 140), FNUZ, scalar.amax_over_largest(FNUZ, bound=224)),
    "fp8:block=column": ((140, 3), (140, 1), E4M3, scalar.amax_over_largest(E4M3)),
    "nvfp4:block=16x1": ((37, 5), (16, 1), E2M1, scalar.nvfp4([6], 448)),
    "mxfp8:block=32x1": ((70, 3), (32, 1), E4M3, scalar.mx(E4M3, "floor")),
    "int8": ((2, 2, 70), (1, 70), INT8, scalar.amax_over_largest(INT8)),
    "int4:block=3x8": ((7, 20), (3, 8), INT4, scalar.amax_over_largest(INT4)),
    "fp8-experts": ((256, 2), (128, 1), E4M3, scalar.amax_over_largest(E4M3)),
    "codebook:map=nf4,block=32": ((5, 27), 32, NF4, scalar.amax_over_largest(NF4)),
}


def drawn(shape, seed):
    """Rows and columns have magnitudes of their own, so that a block with the wrong members gets the wrong scale."""
    draw = random.Random(seed)
    columns = [draw.uniform(0.5, 8) for _ in range(shape[-1])]
    rows = [draw.uniform(0.5, 8) for _ in range(math.prod(shape[:-1]))]
    return torch.tensor([draw.gauss(0, row * column) for row in rows for column in columns]).view(shape)


def by_the_scalar_reference(recipe):
    shape, block, table, scale_rule = RECIPES[recipe]
    x = drawn(shape, recipe)
    codes, scales = scalar.quantize(x.flatten().tolist(), shape, block, table, scale_rule)
    given = task(recipe, x)
    scales = torch.tensor(scales, dtype=torch.uint8 if isinstance(scales[0], int) else torch.float32)
    codes = torch.tensor(codes, dtype=torch.uint8).view(given.recipe.element.code_dtype)
    output = Quantized(codes.view(shape), scales.view(given.grid.scale_shape))
    return given, output, scalar.blocks_of(shape, block)


def test_every_family_has_a_scalar_reference():
    assert {recipe.partition(":")[0] for recipe in RECIPES} == set(RECIPE_FAMILIES)


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_judge_and_the_reference_agree_with_the_scalar_reference(recipe):
    given, output, blocks = by_the_scalar_reference(recipe)
    assert judge(given, output).valid

    # In these dialects float32 rounds as seldom as it can, and on these seeds it then changes no code.
    ours = reference.quantize(given, {"scale-order": "b/Q", "element-order": "x/s"})
    decode = given.recipe.element.decode
    assert torch.equal(ours.scales, output.scales) and torch.equal(decode(ours.codes), decode(output.codes))

    # The judge finds a flipped sign in the block where the scalar reference has that element.
    for number in {0, len(blocks) // 2, len(blocks) - 1}:
        index = max(blocks[number], key=lambda index: abs(given.x.flatten()[index]))
        table = RECIPES[recipe][2]
        codes = output.codes.clone()
        as_bytes = codes.view(torch.uint8).view(-1)
        as_bytes[index] = scalar.nearest(table, -table[int(as_bytes[index])])
        (judged,) = judge(given, Quantized(codes, output.scales)).layers
        assert judged.wrong.tolist() == [number] or (len(blocks) == 1 and len(judged.wrong) == 1)
