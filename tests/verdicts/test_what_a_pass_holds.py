"""A pass holds at a model's shapes and magnitudes, no allowance hides damage, and sound kernels are not accused."""

import math

import pytest
import torch
import tuned_kernels
from safetensors.torch import save_file
from support import ROOT, causes_in, check_run, results_of, samebits

from samebits.backends import Recipe
from samebits.cases.suites import SUITES
from samebits.harness.assertions import assert_conforms
from samebits.reports.findings import findings

TUNED = ROOT / "tests" / "tuned_kernels.py"
STOCHASTIC = "mxfp4:rule=rceil,rounding=stochastic"


def check(kernel, recipe, *more):
    return results_of("check", f"{TUNED}:{kernel}", "--recipe", recipe, "--in-process", "--no-shrink", *more)


def causes_on(reach, document):
    return {cause["id"] for result in document["results"] for cause in result["causes"] if cause["reach"] == reach}


def own_tensor(size, rows=128):
    save_file({"gradient": size * torch.randn(rows, 256, generator=torch.manual_seed(0))}, "own.safetensors")
    return "--input", "own.safetensors"


# The kernel, its recipe, a case of the default check that shows its fault, and the cause.
HIDDEN_FAULTS = [
    ("bad_prefill", "mxfp8:rule=rceil", "weights/33x2048/bf16/0", "shape"),
    ("narrow_rows_only", "fp8", "activations/1x28672/bf16/0", "position"),
    ("norm_with_a_capped_grid", "fp8:before=rmsnorm", "activations/4100x2048/bf16/0", "zeroed"),
    ("short_offsets", "fp8:experts=offsets", "weights/32928x128/bf16/0", "expert-offsets"),
    ("few_experts_only", "fp8:experts=masked", "weights/264x2x256/bf16/0", "expert-offsets"),
    ("clipping_norm", "fp8:before=rmsnorm", "activations/1x7168/bf16/0", "unexplained-scale"),
    ("fp8,dequantize=decode_batches_only", "fp8", "activations/1x7168/bf16/0", "missing-scale"),
    ("no_noise_in_gradients", STOCHASTIC, "gradients/16x2048/bf16/0", "biased-rounding"),
    ("underflowing_scales", "fp8:element=e5m2", "gradients/16x2048/fp16/0", "scale-underflow"),
    ("underflowing_tensor_scale", "fp8:element=e5m2,block=tensor", "small-gradients/8x2048/fp16/0", "scale-underflow"),
    ("flushes_gradients", "fp8", "small-gradients/8x2048/bf16/0", "zeroed"),
    ("floors_its_divisor", "fp8", "gradients/16x2048/bf16/0", "floored-divisor"),
    ("floors_every_other_block", "fp8", "gradients/16x2048/bf16/0", "crushed-blocks"),
    ("odd_scales_for_zeros", "fp8:pow2=true", "zeros/128x384/bf16/0", "not-a-power-of-two"),
    ("floored_at_the_dtypes_epsilon", "int8:rule=centered", "quiet/128x256/bf16/0", "input-dtype"),
]


@pytest.mark.parametrize(("kernel", "recipe", "case", "cause"), HIDDEN_FAULTS, ids=[row[0] for row in HIDDEN_FAULTS])
@pytest.mark.slow
def test_a_fault_at_a_models_shapes_or_magnitudes_is_named(kernel, recipe, case, cause):
    assert case in {each.id for each in SUITES["thorough"].cases(Recipe.parse(recipe), 0, False)}
    finished, document = check(kernel, recipe, "--cases", case)
    assert finished.code == 1 and cause in causes_in(document, "wrong")


@pytest.mark.slow
@pytest.mark.parametrize(("kernel", "recipe"), [row[:2] for row in HIDDEN_FAULTS])
def test_and_the_default_check_gets_that_far(kernel, recipe):
    finished, document = check(kernel, recipe)
    assert finished.code == 1 and causes_in(document, "wrong")


def test_the_report_says_which_shapes_were_reached():
    finished, _ = check("takes_whole_tiles,multiple=16x256", "fp8", "--cases", "gradients,small-gradients", "--verbose")
    assert finished.code == 0
    assert (
        "Models' shapes: 16 to 128 rows of 2,048 columns; the largest was 128x2048. Declined: 8x2048." in finished.out
    )


def test_a_pass_at_no_models_shape_says_so_in_its_last_line():
    finished, _ = check("fp8,multiple=128x128", "fp8", "--cases", "normal,activations/1x7168/bf16/0")
    assert finished.code == 0 and finished.out.splitlines()[-1].endswith("none at a model's shape")


def test_ones_own_tensor_does_not_share_its_seed_with_the_noise():
    assert check("random_mxfp4", STOCHASTIC, *own_tensor(1.0))[0].code == 0


def test_small_values_of_ones_own_get_the_tests_of_noise():
    sound, _ = check("random_mxfp4", STOCHASTIC, *own_tensor(1e-4), "--verbose")
    assert sound.code == 0 and "The noise was tested on 32,7" in sound.out
    assert check("truncating_mxfp4", STOCHASTIC, *own_tensor(1e-4))[0].code == 1


def test_too_few_draws_are_no_evidence():
    finished, _ = check("random_mxfp4", STOCHASTIC, *own_tensor(1.0, rows=2))
    assert finished.code and "too few to test the noise" in finished.out


def test_a_floor_passes_and_its_cost_is_given():
    finished, _ = check("floored_mxfp4", "mxfp4:rule=rceil", "--cases", "normal,gradients/16x2048/bf16/0")
    assert finished.code == 0 and "a floor under its scales, which costs small values" in finished.out


@pytest.mark.parametrize("command", [("check",), ("compare", "reference", "--require", "valid")])
def test_but_not_if_it_ruins_ones_own_tensor(command):
    arguments = (*command, f"{TUNED}:floored_mxfp4", "--recipe", "mxfp4:rule=rceil", "--in-process")
    assert samebits(*arguments, *own_tensor(1e-2)).code == 0
    finished = samebits(*arguments, *own_tensor(1e-6))
    assert finished.code == 1 and "Lower the floor" in finished.out


@pytest.mark.parametrize(
    ("alone", "with_another", "recipe", "allowed"),
    [
        ("inverted", "inverted_with_nans", "fp8", "inverse-scales"),
        ("ties_away", "ties_away_and_drops_a_column", "mxfp4:rule=rceil", "tie-rule"),
        (None, "added_epsilon_and_no_noise", "fp8:rounding=stochastic", "added-epsilon"),
    ],
)
def test_an_allowed_cause_hides_no_other(alone, with_another, recipe, allowed):
    options = ("--cases", "normal/128x256/bf16/0", "--allow", allowed)
    if alone:
        finished, document = check(alone, recipe, *options)
        assert (finished.code, causes_in(document)) == (0, {allowed})
    finished, document = check(with_another, recipe, *options)
    assert finished.code == 1 and causes_in(document) - {allowed}


SOUND = [
    ("up_times_gate_first", "fp8:before=silu-mul", "gates"),
    ("up_times_sigmoid_first", "fp8:before=silu-mul", "gates"),
    ("weight_times_input_first", "fp8:before=rmsnorm", "near-eps"),
    ("weight_times_root_first", "fp8:before=rmsnorm", "near-eps"),
    ("floored_fake", "fp8", "tiny"),
    ("fake_that_decodes_narrowly", "fp8", "tiny"),
    ("fused_fake", "fp8:before=rmsnorm", "activations/3x14336/bf16/0"),
    ("fake_with_bf16_scales", "int4:block=1x128", "quiet"),
    ("random_fake", STOCHASTIC, "largest"),
    ("mxfp8", "mxfp8:rule=rceil", "tiny"),
    ("mxfp4", "mxfp4:rule=rceil", "ties"),
]


@pytest.mark.parametrize(("kernel", "recipe", "family"), SOUND)
def test_a_sound_kernel_is_not_accused(kernel, recipe, family):
    assert_conforms(getattr(tuned_kernels, kernel), recipe, cases=["normal", family])


@pytest.mark.slow
@pytest.mark.parametrize(("kernel", "recipe"), [row[:2] for row in SOUND])
def test_nor_by_the_default_check(kernel, recipe):
    assert_conforms(getattr(tuned_kernels, kernel), recipe)


def test_rounding_twice_is_said():
    finished, _ = check("fake_that_decodes_narrowly", "fp8", "--cases", "normal")
    assert finished.code == 0 and "narrow-decoding" in finished.out


SHAPES = ("--cases", "normal/16x256/bf16/0,normal/3x128/bf16/0,normal/16x200/bf16/0,normal/2x16x256/bf16/0")


def verdicts(document):
    return [result["verdict"] for result in document["results"] if not result.get("variation")]


def test_a_librarys_own_assertions_on_shapes_need_no_guard():
    finished, document = check("takes_matrices", "fp8", *SHAPES, "--verbose")
    assert (finished.code, verdicts(document)) == (0, ["valid", "valid", "skipped", "skipped"])
    assert "assert columns % 128 == 0" in finished.out


def test_other_limits_can_be_declared():
    assert check("takes_whole_tiles", "fp8", *SHAPES)[0].code == 1
    finished, document = check("takes_whole_tiles,ndim=2,multiple=16x256", "fp8", *SHAPES)
    assert (finished.code, verdicts(document)) == (0, ["valid", "skipped", "skipped", "skipped"])


@pytest.mark.parametrize("option", ["ndim=two", "ndim=0", "multiple=1x2x3", "multiple=-128"])
def test_a_bad_limit_is_named(option):
    finished = samebits("check", f"{TUNED}:fp8,{option}", "--recipe", "fp8", "--in-process")
    assert finished.code == 2 and f"{option.partition('=')[0]} takes" in finished.err


def test_a_float_that_is_no_scale_of_the_format_is_not_rounded_to_one():
    finished, _ = check("inexact_scales", "mxfp8:rule=rceil", "--cases", "normal")
    assert finished.code and "must be values of E8M0" in finished.out + finished.err


@pytest.mark.parametrize(
    ("kernel", "recipe", "cause"),
    [
        ("saturates_early", "fp8", "early-overflow"),
        ("reversed_scales", "fp8", "misplaced-scales"),
        ("mantissa_in_the_exponents", "mxfp8:rule=rceil", "stray-bits"),
        ("fp8,dequantize=decode_at_a_wrong_stride", "fp8", "misplaced-scales"),
    ],
)
def test_the_cause_is_named(kernel, recipe, cause):
    _, document = check(kernel, recipe, "--cases", "weights/33x2048/bf16/0")
    assert causes_in(document) == {cause}


def test_harm_is_measured_on_a_models_values():
    run = check_run(tuned_kernels.floored_at_the_dtypes_epsilon, "int8:rule=centered", cases="quiet/128x256/bf16/0")
    (finding,) = findings(run)
    assert 10 < finding.harm < math.inf and finding.example.causes[0].blocks == 128


def test_an_overwritten_input_is_not_called_harmless():
    finished, _ = check("divides_in_place", "fp8", "--cases", "normal")
    assert finished.code == 1 and "Harm: Serious" in finished.out


def test_a_decoder_that_fails_on_every_negative_code_fails_on_ordinary_data():
    _, document = check("fp8,dequantize=decode_without_signs", "fp8", "--cases", "every-code,activations/1x7168/bf16/0")
    assert causes_on("ordinary", document) == {"sign"}


def test_a_tie_rule_is_a_harmless_matter_of_edges():
    with pytest.raises(AssertionError) as failure:
        assert_conforms(tuned_kernels.ties_away, "mxfp4:rule=rceil", cases=["ties", "largest", "nan", "inf"], out=None)
    assert "tie-rule" in str(failure.value) and "NaN or Inf" not in str(failure.value)
