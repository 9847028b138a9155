import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import same_bits, task

from samebits.backends import reference
from samebits.backends.native import bits
from samebits.backends.native.form import NativeForm
from samebits.backends.native.layouts import PACKINGS, PLANES, SCALE_LAYOUTS, WHOLE_FIELDS
from samebits.backends.native.scale_storage import Frame
from samebits.backends.native.shapes import FormError
from samebits.backends.native.storage import Storage
from samebits.backends.spec import Recipe
from samebits.backends.spec.grid import Grid
from samebits.cases.suites import SUITES
from samebits.harness.judge import stale_padding


@pytest.mark.parametrize(
    ("shape", "offsets"),
    [
        ((128, 4), {(0, 3): 3, (32, 0): 4, (1, 0): 16, (31, 3): 499, (127, 3): 511}),
        ((129, 5), {(0, 4): 512, (128, 0): 1024, (128, 4): 1536}),
    ],
)
def test_128x4_offsets_from_nvfp4_doctor(shape, offsets):
    grid = torch.arange(1, shape[0] * shape[1] + 1).view(shape)
    stored = SCALE_LAYOUTS["128x4"].arrange(grid).flatten()
    assert {place: stored.tolist().index(grid[place]) for place in offsets} == offsets


def test_8x4_tiles_are_row_major_inside_and_between():
    grid = torch.arange(1, 46).view(9, 5)
    stored = SCALE_LAYOUTS["8x4"].arrange(grid).flatten().tolist()
    assert [stored.index(grid[place]) for place in ((1, 0), (7, 3), (0, 4), (8, 0), (8, 4))] == [4, 31, 32, 64, 96]


@given(
    st.integers(1, 300),
    st.integers(1, 11),
    st.sampled_from([*SCALE_LAYOUTS.values(), *(each.in_blocks_of(6) for each in PACKINGS.values())]),
)
def test_layouts_round_trip_and_pad_with_zeros(rows, columns, layout):
    grid = torch.arange(1, rows * columns + 1).view(rows, columns)
    stored = layout.arrange(grid)
    assert torch.equal(stored.flatten()[layout.places(rows, columns)], grid)
    restored = layout.restore(stored, rows, columns)
    assert torch.equal(restored[:rows, :columns], grid)
    assert restored.count_nonzero() == stored.count_nonzero() == grid.numel()


@given(st.integers(1, 8), st.lists(st.integers(0, 255), max_size=40), st.booleans())
def test_fields_of_every_width_are_one_stream_of_bits(width, numbers, high_first):
    numbers = [number % 2**width for number in numbers]
    step = 1 if high_first else -1
    stream = "".join(f"{number:0{width}b}"[::step] for number in numbers)
    data = [int(stream[start : start + 8].ljust(8, "0")[::step], 2) for start in range(0, len(stream), 8)]
    packed = bits.pack(torch.tensor(numbers, dtype=torch.uint8), width, high_first)
    assert packed.tolist() == data
    assert bits.unpack(packed, width, high_first).tolist()[: len(numbers)] == numbers


@pytest.mark.parametrize("packing", [PLANES, WHOLE_FIELDS], ids=["planes", "whole-fields"])
@pytest.mark.parametrize("width", [3, 5, 6, 7])
def test_the_packings_of_checkpoints_read_what_they_write(packing, width):
    fields = torch.randint(2**width, (3, 70), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    data = bits.as_bytes(packing.pack(fields, width))
    assert data.shape == packing.byte_shape(3, 70, width)
    assert torch.equal(packing.unpack(data, 3, 70, width)[:, :70], fields)


@pytest.mark.parametrize(("borrows", "word"), [(False, 0x7777767F), (True, 0x7777766F)])
def test_a_zero_point_of_0_less_1_wraps_or_borrows_from_the_next(borrows, word):
    recipe = Recipe.integers(4, "minmax", "row")
    frame = Frame(recipe, Grid.of(recipe, (8, 8)))
    storage = Storage(
        PACKINGS["int32"], unsigned=True, zero_point_offset=-1, zero_points_wrap=True, zero_points_borrow=borrows
    )
    points = torch.tensor([[0, 8, 7, 8, 8, 8, 8, 8]], dtype=torch.int32).T - 8
    stored = storage.write_zero_points(points, frame)
    assert stored.tolist() == [[word]]
    assert torch.equal(storage.read_zero_points(stored, (8, 1), frame), points)


@pytest.mark.parametrize(("first", "packed"), [("low", [0x21, 0x03]), ("high", [0x12, 0x30])])
def test_nibble_orders(first, packed):
    assert PACKINGS[first].pack(torch.tensor([[1, 2, 3]], dtype=torch.uint8), 4).tolist() == [packed]
    assert PACKINGS[first].unpack(torch.tensor([packed], dtype=torch.uint8), 1, 3, 4).tolist() == [[1, 2, 3, 0]]


@pytest.mark.parametrize(
    ("recipe", "form"),
    [
        ("nvfp4", NativeForm("low", "128x4")),
        ("nvfp4:block=16x16", NativeForm("high", "padded", repeated_rows=True)),
        ("mxfp4", NativeForm("low", "8x4")),
        ("fp8:pow2=true", NativeForm(scale_layout="transposed", inverse=True)),
        ("fp8:block=128x1", NativeForm(transposed_codes=True)),
        ("codebook:map=nf4,nested=true", NativeForm("high")),
    ],
)
def test_a_form_reads_what_it_writes(recipe, form):
    given = task(recipe, "normal/3x45x201/bf16/0")
    output = reference.quantize(given, {})
    back = form.read(form.write(output, given), given)
    assert same_bits(back.codes, output.codes) and same_bits(back.scales, output.scales)


def test_rows_of_a_tile_that_disagree_are_not_papered_over():
    given, form = task("nvfp4:block=16x16", "normal/16x16/bf16/0"), NativeForm(repeated_rows=True)
    native = form.write(reference.quantize(given, {}), given)
    native["scales"][5] -= 1
    with pytest.raises(FormError, match="must repeat one scale"):
        form.read(native, given)


@pytest.mark.parametrize(("layout", "judged"), [("128x4", True), ("8x4", True), ("padded", False)])
@pytest.mark.parametrize("shape", ["64x96", "48x80"])
def test_the_padding_of_scales_is_judged_only_where_a_gemm_reads_it(layout, judged, shape):
    given, form = task("nvfp4", f"normal/{shape}/bf16/0"), NativeForm(scale_layout=layout)
    assert f"outliers/{shape}/bf16/0" in [case.id for case in SUITES["thorough"].cases(given.recipe, 0, False)]
    native = form.write(reference.quantize(given, {}), given)
    native["scales"][native["scales"] == 0] = 0xFF
    assert bool(stale_padding(given.recipe, form.read(native, given))) == judged


def test_the_scales_of_aligned_columns_are_part_of_the_matrix_in_every_layout():
    given = task("mxfp8", "normal/2x32/bf16/0")
    output = reference.quantize(given, {})
    native = {"codes": torch.nn.functional.pad(output.codes, (0, 32)), "scales": output.scales.repeat(1, 2)}
    assert stale_padding(given.recipe, NativeForm(alignment=64).read(native, given)).keys() == {"scales"}
