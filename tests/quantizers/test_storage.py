"""What a form writes, it reads back and can point at."""

from contextlib import suppress
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import same_bits, task

from samebits.backends import Recipe, UsageError, reference
from samebits.backends.native.bits import as_bytes
from samebits.backends.native.form import NativeForm
from samebits.backends.native.layouts import PACKINGS, SCALE_LAYOUTS
from samebits.backends.native.options import check_form
from samebits.backends.native.scale_storage import Frame
from samebits.harness.judge import stale_padding
from samebits.harness.run.plan import named_recipes

MORE_RECIPES = (
    "int4:rule=minmax,block=8x6",
    "int4:rule=minmax,block=tensor",
    "int8:rule=minmax,block=column",
    "int4:rule=minmax,block=1x32,scale=given,experts=offsets",
    "mxfp4:block=32x1",
)
RECIPES = [*named_recipes(["all"]), *map(Recipe.parse, MORE_RECIPES)]
OPTIONS = {
    "transposed": st.booleans(),
    "transposed_codes": st.booleans(),
    "packed": st.sampled_from([None, *PACKINGS]),
    "scale_layout": st.sampled_from(list(SCALE_LAYOUTS)),
    "zero_point_layout": st.sampled_from([None, None, None, *SCALE_LAYOUTS]),
    "inverse": st.booleans(),
    "unsigned": st.booleans(),
    "oversized": st.booleans(),
    "repeated_rows": st.booleans(),
    "alignment": st.sampled_from([None, 1, 6, 32, 128]),
}


def with_what_fits(options, recipe):
    form = NativeForm()
    for name, value in options.items():
        with suppress(UsageError):
            check_form(replace(form, **{name: value}), recipe)
            form = replace(form, **{name: value})
    return form


def ragged_task(recipe, rows, columns):
    shape = f"{rows}x{columns}"
    if recipe.by_expert:
        shape = f"{128 * (rows % 3 + 1)}x{columns}"
    elif recipe.experts == "masked":
        shape = f"3x{rows * recipe.blocking.rows}x{2 * columns}"
    elif recipe.transform:
        shape = f"{16 * rows}x{2 * columns}"
    return task(recipe, f"rows/{shape}/bf16/0")


def assert_read_back(form, given):
    output = reference.quantize(given, {}).without_idle_rows(given)
    back = form.read(form.write(output, given), given)
    assert same_bits(back.codes, output.codes)
    if form.inverse and not given.recipe.nested:
        assert same_bits(back.inverse_scales, output.scales.reciprocal().where(back.inverse_scales != 0, 0))
    else:
        assert same_bits(back.scales, output.scales)
    assert output.zero_points is None or same_bits(back.zero_points, output.zero_points)
    assert not stale_padding(given.recipe, back)
    return back


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
@settings(max_examples=15)
@given(st.fixed_dictionaries(OPTIONS), st.integers(1, 140), st.integers(1, 270))
def test_every_form_reads_what_it_writes_and_finds_each_value(recipe, options, rows, columns):
    form, given = with_what_fits(options, recipe), ragged_task(recipe, rows, columns)
    back = assert_read_back(form, given)
    frame, grid = Frame.of(given), given.grid
    row, column = columns * 7 % grid.rows, rows * 11 % grid.columns
    if place := form.storage.locate_code(back.native["codes"], row, column, frame):
        field = int(as_bytes(back.native["codes"]).flatten()[place.byte]) >> place.shift
        code = int(back.codes.view(grid.rows, grid.columns)[row, column])
        offset = 2 ** (recipe.element.bits - 1) if form.unsigned else 0
        assert (field - offset - code) % 2**place.width == 0
    else:
        assert recipe.element.bits == 6
    stored = back.native.get("scales")
    if stored is not None and stored.dtype != torch.int32 and not recipe.experts:
        found = stored.flatten()[form.storage.scales.locate(stored, frame)]
        assert same_bits(found, back.inverse_scales if form.inverse else back.scales)


@pytest.mark.parametrize("recipe", ["int4:rule=minmax,block=1x32", "mxfp4", "nvfp4:block=16x16"])
@pytest.mark.parametrize("shape", ["0x64", "4x0", "1x1", "131x201", "3x5x70"])
def test_so_does_every_pair_of_a_packing_and_a_layout(recipe, shape):
    given = task(recipe, f"rows/{shape}/bf16/0")
    for packed in (None, *PACKINGS):
        for layout in SCALE_LAYOUTS:
            assert_read_back(with_what_fits({"packed": packed, "scale_layout": layout}, given.recipe), given)
