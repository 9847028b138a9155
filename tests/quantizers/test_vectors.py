"""Whole blocks with published answers."""

import pytest
import torch
from support import task

from samebits.backends import reference
from samebits.backends.native.bits import pack
from samebits.harness.judge.blocks import judge_blocks
from samebits.harness.judge.evidence import Evidence


def from_bits(bits):
    return torch.tensor(bits, dtype=torch.int32).view(torch.float32).item()


def quantized(recipe, values):
    given = task(recipe, [values])
    output = reference.quantize(given, {})
    assert not judge_blocks(Evidence.of(given, output)).any()
    return output


@pytest.mark.parametrize(
    ("rule", "amax", "scale", "codes"), [("static6", 2688, 0x4D, [3, 5, 6, 7]), ("mse", 1536, 0x52, [2, 4, 5, 6])]
)
def test_the_four_over_six_papers_example(rule, amax, scale, codes):
    output = quantized(f"nvfp4:rule={rule}", [10, 20, 30, 40, *[0] * 12, amax])
    assert (output.scales[0, 0], output.codes[0, :4].tolist()) == (scale, codes)


def test_the_mxfp4_block_of_aiter_974():
    values = [
        *(0.3463, -0.0499, 0.3794, -2.3764, 0.3960, 0.5989, -0.6250, -0.4239, -0.6192, 0.2761, -0.3746, 0.1462),
        *(0.5216, -0.5194, -0.8497, -0.8237, 0.5145, 0.3508, 0.0298, -0.3462, 0.3917, 0.1096, 1.4494, 1.7009),
        *(-0.5473, -2.0851, 1.8099, 0.3587, 1.4622, -2.3143, 0.3412, -0.8931),
    ]
    output = quantized("mxfp4", values)
    packed = [129, 226, 34, 170, 26, 25, 162, 187, 18, 144, 2, 85, 234, 22, 229, 193]
    assert (output.scales.item(), pack(output.codes[0], 4).tolist()) == (126, packed)
    assert quantized("mxfp4", [8, from_bits(0x3F000000), from_bits(0x3F000003)]).codes.tolist() == [[6, 0, 1]]


@pytest.mark.parametrize(
    ("value", "floor", "rceil"),
    [
        (0, (0, 0x00), (0, 0x00)),
        (2.0**-126, (0, 0x40), (0, 0x40)),
        (448, (127, 0x7E), (127, 0x7E)),
        (480, (127, 0x7E), (128, 0x77)),
        (from_bits(0x40600001), (120, 0x7E), (121, 0x76)),
        (from_bits(0x43FFFFFF), (127, 0x7E), (128, 0x78)),
    ],
)
def test_torchaos_constant_mxfp8_blocks(value, floor, rceil):
    outputs = [quantized(f"mxfp8:rule={rule}", [value] * 32) for rule in ("floor", "rceil")]
    assert [(output.scales.item(), output.codes[0, 0].item()) for output in outputs] == [floor, rceil]


def test_the_scale_of_torchao_436():
    assert quantized("mxfp8:element=e5m2", [*range(1, 32), from_bits(0x42FFFFFF)]).scales.item() == 118
