"""No correct GEMM is accused, and each faulty one is found and never misnamed."""

import itertools
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from zoo import causes, named
from zoo.gemm_faults import FAULTS
from zoo.gemm_score import judged, true_names
from zoo.gemms import (
    FP8_ROWS,
    ORDERS,
    SCALE_ORDERS,
    SOUND,
    W4A16,
    Entry,
    biased,
    by_groups,
    by_rows,
    sound_gemm,
    truncating_sum,
)

from samebits.backends.gemm.arguments import arguments_for
from samebits.backends.gemm.kernel import GemmKernel
from samebits.backends.gemm.product import Product
from samebits.cases.gemm.case import GemmCase
from samebits.cases.gemm.families import GEMM_FAMILIES
from samebits.harness.gemm.judge import expect
from samebits.reports.findings import findings
from samebits.reports.shapes import rule_for
from samebits.reports.wording.gemms import arithmetic, where_it_shows

BLOCKS = {"tensor": (0, 0), "row": (1, 0), "1x128": (1, 128), "1x32": (1, 32), "128x128": (128, 128)}
FAMILIES = [name for name in GEMM_FAMILIES if name != "scale-range"]

UNEXPLAINED = {"garbage_in_padded_weight", "amax_of_the_first_columns"}
NOT_IN_THE_QUICK_SUITE = {"k_tail_unbounded", "bias_twice_under_split_k", "expert_number_in_a_byte"}
NOT_IN_THE_QUICK_SUITE |= {
    "first_rows_scale_in_a_wide_tile",
    "second_split_lost_at_a_middling_m",
    "bias_added_by_each_split",
    "lowest_code_clamped_in_small_batches",
    "activations_in_fp16_at_a_middling_m",
    "splits_of_a_deep_k_rounded_down",
    "last_columns_of_a_wide_weight_unwritten",
    "splits_of_a_deep_k_stored_in_fp16",
    "busy_expert_cut_off",
    "subnormals_flushed_on_a_fast_path",
    "accumulator_kept_between_tiles",
}


@st.composite
def sound_trials(draw):
    a, b = (draw(st.sampled_from(list(BLOCKS))) for _ in range(2))
    function = sound_gemm(
        BLOCKS[a],
        BLOCKS[b],
        order=draw(st.sampled_from(list(ORDERS))),
        splits=draw(st.sampled_from([1, 2, 3, 8])),
        scale_order=draw(st.sampled_from(list(SCALE_ORDERS))),
        dtype=draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float16])),
        truncating=draw(st.booleans()),
        promote=draw(st.sampled_from([None, 128])),
    )
    element = draw(st.sampled_from(["e4m3", "e5m2"]))
    shape = (
        draw(st.integers(1, 20)),
        draw(st.sampled_from([1, 24, 130])),
        draw(st.sampled_from([1, 100, 384, 1040, 8320])),
    )
    case = f"{draw(st.sampled_from(FAMILIES))}/{'x'.join(map(str, shape))}/codes/{draw(st.integers(0, 999))}"
    return Entry(function, f"fp8:block={a},element={element}", f"fp8:block={b}"), case


def assert_is_not_accused(entry, case):
    task = GemmCase.parse(case).task(Product.of(entry.a, entry.b), "cpu")
    result = entry.function(**arguments_for(task, GemmKernel(entry.function), "cpu").tensors)
    assert not expect(task).misses(result).any()


@settings(max_examples=150)
@given(sound_trials())
def test_no_order_split_dtype_or_accumulator_is_accused(trial):
    assert_is_not_accused(*trial)


@settings(max_examples=1000)
@given(sound_trials())
@pytest.mark.slow
def test_nor_is_one_in_many_more_trials(trial):
    assert_is_not_accused(*trial)


def test_an_accumulator_of_eleven_bits_is_accused():
    def eleven_bits(a, a_scales, b, b_scales):
        return truncating_sum(a, b, bits=11) * a_scales * b_scales.T

    assert causes(
        judged(Entry(eleven_bits, "fp8:block=row", "fp8:block=row"), cases=["cancelling/4x32x4096/codes/0"])
    ) == {"narrow-sums"}


@pytest.mark.parametrize("name", SOUND)
@pytest.mark.slow
def test_a_sound_gemm_passes(name):
    assert judged(SOUND[name], "quick", device="cpu").exit_code == 0


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.slow
def test_a_fault_is_found_and_not_misnamed(name):
    entry = FAULTS[name]
    run = judged(entry, None if name in NOT_IN_THE_QUICK_SUITE else "quick", device="cpu")
    assert run.exit_code == 1 and named(run) <= true_names(entry)
    assert bool(named(run)) == (name not in UNEXPLAINED)


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("scale_pitch_rounded_up_to_four", "sums/16x256x384/codes/0"),
        ("high_nibble_first", "sums/16x64x256/codes/0"),
        ("split_k_reduced_in_bf16", "cancelling/4x64x1024/codes/0"),
        ("sum_rounded_before_its_scales", "scaled-sums/16x64x512/codes/0"),
        ("lowest_code_clamped", "read-back/16x256x64/codes/0"),
        ("only_activations_masked", "sums/16x64x100/codes/0"),
        ("first_experts_scales_for_all", "sums/32x32x64/codes/0"),
        ("accumulator_kept_between_tiles", "sums/2x4224x128/codes/0"),
        ("no_floor_under_a_tensors_amax", "zero-input/1x16x64/x/0"),
        ("weight_truncated_to_bf16", "read-back/16x256x512/codes/0"),
        ("splits_of_a_deep_k_stored_in_fp16", "read-back/16x128x8320/codes/0"),
    ],
)
def test_one_case_names_a_fault(name, case):
    found = causes(judged(FAULTS[name], cases=[case], device="cpu"))
    assert found and found <= true_names(FAULTS[name])


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        (
            "scale_pitch_rounded_up_to_four",
            "N is above 128 and the number of blocks of 128 along K is no multiple of 4",
        ),
        ("square_weight_not_transposed", "N equals K"),
        ("small_batches_scaled_twice", "M is at most 16"),
        ("splits_of_a_deep_k_rounded_down", "K is at least 2,880 and K is no multiple of 128"),
        ("last_columns_of_a_wide_weight_unwritten", "N is above 4,096 and N is no multiple of 64"),
    ],
)
@pytest.mark.slow
def test_a_report_gives_the_shapes_that_show_a_fault(name, rule):
    run = judged(FAULTS[name], cases=["sums"], device="cpu")
    assert where_it_shows(findings(run)[0], run).startswith(f"Where {rule}: ")


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"scale_order": "b-first", "dtype": torch.bfloat16}, ("bf16", "float32", "(sum * b's) * a's")),
        ({"truncating": True}, ("fp32", "13 fraction bits, kept for over 128 terms", "(sum * a's) * b's")),
        (
            {"truncating": True, "promote": 128, "scale_order": "together", "dtype": torch.float16},
            ("fp16", "13 fraction bits, moved to float32 every 128 terms", "sum * (a's * b's)"),
        ),
    ],
)
def test_probes_find_how_a_gemm_computes(options, steps):
    entry = Entry(sound_gemm((1, 0), (1, 0), **options), "fp8:block=row", "fp8:block=row")
    run = judged(entry, cases=["normal/4x16x512/codes/0"], device="cpu")
    assert tuple(run.results[0].arithmetic.values()) == steps


def test_a_kernel_that_declines_a_whole_family_does_not_pass():
    def shy(a, a_scales, b, b_scales):
        if (a.float() != 0).sum(1).max() <= 1:
            raise NotImplementedError("takes no such input")
        return by_rows(a, a_scales, b, b_scales)

    run = judged(Entry(shy, "fp8:block=row", "fp8:block=row"), cases=["8x16x32"], device="cpu")
    assert run.exit_code == 1 and "was not tested on read-back" in run.untested[0]


def test_a_view_that_leads_to_a_less_exact_kernel_is_not_called_misread():
    def splitting(a, b, b_scales, bias=None):
        if a.data_ptr() % 16 == 0:
            return biased(by_groups(a, b, b_scales), bias).bfloat16()
        is_early = torch.arange(a.shape[1]) < a.shape[1] // 2
        so_far = biased(by_groups(a * is_early, b, b_scales), bias).bfloat16()
        return (so_far + by_groups(a * ~is_early, b, b_scales)).bfloat16()

    run = judged(Entry(splitting, *W4A16), cases=["sums/128x256x256/codes/0/bias"], device="cpu")
    assert named(run) == {"narrow-sums"}


def test_a_layer_that_misses_part_of_its_amax_is_not_said_to_drop_terms():
    run = judged(FAULTS["amax_of_the_first_columns"], cases=["read-back/16x128x8320/x/0"], device="cpu")
    assert causes(run) == {"unexplained-result"}


def test_a_race_that_is_lost_every_time_gets_no_second_name():
    calls = itertools.count()

    def racing(a, a_scales, b, b_scales):
        k = a.shape[1] // 2 if len(a) == 1 or next(calls) % 2 == 0 else a.shape[1]
        return by_rows(a[:, :k], a_scales, b[:, :k], b_scales)

    run = judged(Entry(racing, *FP8_ROWS), cases=["sums/16x64x256/codes/0", "sums/1x64x256/codes/0"], device="cpu")
    assert causes(run) == {"nondeterministic"}


def test_a_transposed_result_has_one_cause():
    def transposing(a, a_scales, b, b_scales):
        return by_rows(a, a_scales, b, b_scales).bfloat16().T

    assert causes(judged(Entry(transposing, "int8", "int8"), cases=["64x64x256"], device="cpu")) == {
        "misplaced-outputs"
    }


def test_no_block_is_blamed_for_a_result_that_is_wrong_without_any():
    run = judged(FAULTS["only_activations_masked"], cases=["sums/16x64x400/codes/0"], device="cpu")
    assert run.results[0].excerpt.position.endswith("K from 0 to 399")


def test_a_rule_holds_for_every_family_that_shows_the_fault():
    def halved_when_deep(a, a_scales, b, b_scales):
        return by_rows(a, a_scales, b, b_scales) / (2 if a.shape[1] >= 512 else 1)

    failing = ["sums/16x64x512", "sums/32x64x512", "read-back/16x32x1024"]
    passing = [f"sums/{m}x32x{k}" for m in (16, 32) for k in (64, 128)]
    cases = [f"{each}/codes/0" for each in (*failing, *passing)]
    run = judged(Entry(halved_when_deep, *FP8_ROWS), cases=cases, device="cpu")
    assert where_it_shows(findings(run)[0], run).startswith("Where K is at least 512: ")


def test_a_fault_in_some_columns_is_not_told_of_them_all():
    def stale_in_the_last_tile(a, a_scales, b, b_scales):
        stale = torch.where(torch.arange(len(b))[:, None] < 96, b_scales, b_scales[0])
        return by_rows(a, a_scales, b, stale)

    run = judged(Entry(stale_in_the_last_tile, *FP8_ROWS), cases=["sums/16x128x256/codes/0"], device="cpu")
    (finding,) = findings(run)
    assert finding.cause.id == "misplaced-scales"
    assert re.search(r", but only for columns 9\d to 12\d of 128$", finding.cause.text)


@pytest.mark.parametrize(
    ("failing", "passing", "clause"),
    [
        ([129, 200, 512], [1, 16, 64, 128], "M is above 128"),
        ([200, 512, 1025], [1, 16, 64, 128], "M is at least 200"),
        ([16, 16], [24, 48, 80, 128], "M is at most 16"),
        ([1, 1], [2, 4, 8, 16], "M is 1"),
    ],
)
def test_a_rule_claims_no_threshold_that_the_cases_do_not_show(failing, passing, clause):
    failing, passing = ([(m, 256, 256) for m in rows] for rows in (failing, passing))
    assert rule_for(failing, passing) == ([clause], 0)


def test_a_rule_may_count_the_tiles_of_the_result():
    failing = [(1, 50257, 768), (16400, 256, 128), (2048, 2048, 512)]
    passing = [(1, 8320, 256), (16, 4096, 512), (4100, 256, 512), (1025, 1024, 256), (256, 256, 512)]
    assert rule_for(failing, passing) == (["the result has at least 256 tiles of 128x128"], 0)


def test_the_arithmetic_is_told_by_rows_only_where_it_changes_with_them():
    def told(function, *shapes):
        cases = [f"normal/{shape}/codes/0" for shape in shapes]
        run = judged(Entry(function, "fp8:block=row", "fp8:block=row"), cases=cases, device="cpu")
        return arithmetic(run).rows[0][2].text

    assert "kept for over 256 terms; " in told(sound_gemm((1, 0), (1, 0), truncating=True), "4x16x512", "8x16x1024")
    promoting = sound_gemm((1, 0), (1, 0), truncating=True, promote=128)
    assert "13 fraction bits, moved to float32 every 128 terms; " in told(promoting, "4x16x256", "8x16x1024")

    def by_depth(a, a_scales, b, b_scales):
        return by_rows(a, a_scales, b, b_scales).to(torch.bfloat16 if a.shape[1] == 512 else torch.float16)

    assert "output: bf16 at M = 4, but fp16 at M = 4, as N and K decide too" in told(by_depth, "4x16x512", "4x16x1024")
