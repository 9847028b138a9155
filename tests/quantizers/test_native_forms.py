"""Native forms, built here byte by byte from their published formulas, are read without glue."""

from itertools import product

import pytest
import torch
from support import same_bits, task

from samebits.backends import UsageError, reference
from samebits.backends.function import FunctionOptions
from samebits.backends.native.form import NativeForm
from samebits.backends.native.layouts import SCALE_LAYOUTS
from samebits.backends.native.options import check_form, read_form
from samebits.backends.native.shapes import FormError
from samebits.harness.judge import judge


def quantized(recipe, shape):
    given = task(recipe, f"rows/{shape}/bf16/0")
    return given, reference.quantize(given, {})


def assert_reads_as(output, given, returned, **options):
    form = read_form(options)
    check_form(form, given.recipe)
    for native in (returned, form.write(output, given)):
        read = form.read(native, given)
        assert same_bits(read.codes, output.codes) and same_bits(read.scales, output.scales)
        assert output.zero_points is None or same_bits(read.zero_points, output.zero_points)
        assert judge(given, read).valid


def scattered(scales, size, place):
    """In a buffer whose padding holds junk."""
    buffer = scales.new_full((size,), 255)
    for row, column in product(*map(range, scales.shape)):
        buffer[place(row, column)] = scales[row, column]
    return buffer


def words(numbers, order=range(8)):
    """Eight to an int32 along each row, lowest bits first."""
    rows = [[*row, *[0] * (-len(row) % 8)] for row in numbers.tolist()]
    packed = [
        [
            sum((row[start + index] & 15) << 4 * place for place, index in enumerate(order))
            for start in range(0, len(row), 8)
        ]
        for row in rows
    ]
    return torch.tensor(packed).int()


@pytest.mark.parametrize("rows", [1, 4, 6])
@pytest.mark.parametrize("width", [128, 512, 640])
def test_tma_aligned_scales_as_a_view_or_as_the_bare_buffer(rows, width):
    given, output = quantized("fp8", f"{rows}x{width}")
    pitch = -(-rows // 4) * 4
    buffer = scattered(output.scales, pitch * width // 128, lambda r, c: pitch * c + r)
    for scales in (buffer.as_strided(output.scales.shape, (1, pitch)), buffer, buffer.view(-1, pitch)):
        assert_reads_as(output, given, (output.codes, scales), scales="tma")


def test_scales_with_other_strides_than_their_layouts_are_refused():
    given, output = quantized("fp8", "6x640")
    with pytest.raises(FormError, match=r"strides \(1, 8\)"):
        NativeForm(scale_layout="tma").read((output.codes, output.scales.T.contiguous().T), given)


@pytest.mark.parametrize("recipe", ["fp8:pow2=true", "mxfp8"])
@pytest.mark.parametrize("shape", ["6x640", "1x128", "8x1024"])
def test_ue8m0_scales_four_to_a_word(recipe, shape):
    given, output = quantized(recipe, shape)
    exponents = output.scales if recipe == "mxfp8" else (output.scales.log2() + 127).to(torch.uint8)
    rows, across = len(exponents), -(-exponents.shape[1] // 4)
    pitch = -(-rows // 4) * 4
    buffer = scattered(exponents, 4 * pitch * across, lambda r, c: 4 * (pitch * (c // 4) + r) + c % 4)
    for scales in (buffer.view(torch.int32).as_strided((rows, across), (1, pitch)), buffer):
        assert_reads_as(output, given, (output.codes, scales), scales="ue8m0")


def test_amd_shuffled_scales_whose_padding_is_never_written():
    given, output = quantized("mxfp4", "300x352")

    def place(r, c):
        return 32 * 16 * (r // 32) + 256 * (c // 8) + 64 * (c % 4) + 4 * (r % 16) + 2 * (c % 8 // 4) + r % 32 // 16

    scales = scattered(output.scales, 512 * 16, place).view(512, 16)
    assert_reads_as(output, given, (output.codes, scales), scales="amd")


def test_gguf_pairs_the_halves_of_a_block():
    given, output = quantized("mxfp4", "3x96")
    blocks = output.codes.view(3, 3, 32)
    assert_reads_as(output, given, (blocks[..., :16] | blocks[..., 16:] << 4, output.scales), packed="gguf")


def test_two_rows_to_a_byte():
    given, output = quantized("int4:block=1x32", "6x64")
    nibbles = output.codes.view(torch.uint8) & 15
    assert_reads_as(output, given, (nibbles[0::2] | nibbles[1::2] << 4, output.scales), packed="rows")


@pytest.mark.parametrize("unsigned", [False, True])
def test_integers_in_words_with_zero_points_down_the_rows(unsigned):
    given, output = quantized("int4:rule=minmax,block=1x32", "11x100")
    codes, zero_points = (each.int() + 8 * unsigned for each in (output.codes, output.zero_points))
    returned = (words(codes), output.scales, words(zero_points.T).T)
    assert_reads_as(output, given, returned, packed="int32", unsigned=unsigned)


def test_awq_is_transposed_and_interleaved():
    given, output = quantized("int4:rule=minmax,block=1x32", "16x96")
    codes, zero_points = (
        words(each.T.int() + 8, (0, 2, 4, 6, 1, 3, 5, 7)) for each in (output.codes, output.zero_points)
    )
    assert_reads_as(output, given, (codes, output.scales.T.contiguous(), zero_points), packed="awq", unsigned=True)


def test_unsigned_bytes():
    given, output = quantized("int8:rule=minmax", "5x70")
    codes, zero_points = ((each.int() + 128).to(torch.uint8) for each in (output.codes, output.zero_points))
    assert_reads_as(output, given, (codes, output.scales, zero_points), unsigned=True)


def test_column_wise_output_that_is_the_quantized_transpose():
    given, output = quantized("nvfp4:block=16x1", "48x20")
    of_transpose = reference.quantize(task("nvfp4", given.x.T.contiguous()), {})
    codes = of_transpose.codes[:, 0::2] | of_transpose.codes[:, 1::2] << 4
    assert_reads_as(output, given, (codes, of_transpose.scales), packed="low", transposed=True)


@pytest.mark.parametrize("options", [{"align": 128}, {"oversized": True}], ids=str)
def test_padded_columns(options):
    given, output = quantized("mxfp8", "5x160")
    padded = [torch.nn.functional.pad(each, (0, each.shape[1] * 3 // 5)) for each in (output.codes, output.scales)]
    read = read_form(options).read(padded, given)
    assert same_bits(read.codes, output.codes) and same_bits(read.scales, output.scales) and judge(given, read).valid
    padded[0][0, -1] = 1
    assert judge(given, read_form(options).read(padded, given)).valid == ("oversized" in options)


@pytest.mark.parametrize("recipe", ["nvfp4:scale=given,experts=masked", "nvfp4:scale=given,experts=offsets"])
def test_each_expert_starts_a_tile_of_swizzled_scales(recipe):
    given, output = quantized(recipe, "3x40x64")
    arrange = SCALE_LAYOUTS["128x4"].arrange
    tiles = [arrange(output.scales[given.expert_of_row == expert]).flatten() for expert in range(given.experts)]
    assert_reads_as(output, given, (output.codes, torch.cat(tiles)), scales="128x4")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_scales_are_valid_only_if_the_codes_are_made_with_them(dtype):
    x = task("fp8", "normal/8x256/fp32/0").x
    exact = x.abs().amax(dim=1, keepdim=True) / 448
    given = task("fp8:block=row", x)
    for divisor, valid in ((exact.to(dtype).float(), True), (exact, False)):
        codes = (x / divisor).clamp(-448, 448).to(torch.float8_e4m3fn)
        assert judge(given, NativeForm().read((codes, exact.to(dtype)), given)).valid == valid


def test_a_tuple_is_named_by_its_order_or_by_returns():
    given, output = quantized("nvfp4", "4x32")
    returned = (output.scales, "a shape", 2688 / output.amax, output.codes)
    with pytest.raises(FormError, match="returns=codes"):
        NativeForm().read(returned, given)
    read = read_form({"returns": "scales+_+global_scale+codes"}).read(returned, given)
    assert same_bits(read.global_scale, returned[2]) and judge(given, read).valid


@pytest.mark.parametrize(
    ("recipe", "options", "words"),
    [
        ("fp8", {"packed": "awq"}, "4-bit codes"),
        ("int4", {"packed": "gguf"}, "no such halves"),
        ("nvfp4", {"unsigned": True}, "int8 and int4"),
        ("fp8", {"scales": "ue8m0"}, "pow2=true"),
        ("fp8", {"align": "0"}, "whole number"),
        ("fp8", {"returns": "codes+codes"}, "twice"),
    ],
)
def test_a_form_that_cannot_hold_the_recipe_is_refused(recipe, options, words):
    with pytest.raises(UsageError, match=words):
        check_form(read_form(options), task(recipe, [[1.0]]).recipe)


def test_options_are_printed_as_they_are_typed():
    text = "scales=tma,unsigned=true,transposed=true,packed=int32,align=64,returns=codes+_+scales"
    assert str(FunctionOptions.read(dict(word.split("=") for word in text.split(",")))) == text
