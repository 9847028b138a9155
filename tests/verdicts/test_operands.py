"""Given scales, experts and fake quantizers, on their way through files, recordings, reproducers and scripts."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import assert_usage_error, causes_in, results_of, samebits, task

from samebits.backends import Recipe, Task, reference
from samebits.harness.judge import judge

KERNELS = """
from zoo import deployed
from zoo.deployed_faults import DEPLOYED_FAULTS

globals().update({fault.name.replace("-", "_"): fault.kernel() for fault in DEPLOYED_FAULTS})
fake = deployed.FakeMxfp4()
unscaled = deployed.UnscaledNvfp4()
"""


@pytest.fixture
def _kernels(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    Path("kernels.py").write_text(KERNELS)


def test_given_scales_are_too_large_and_too_small_and_differ_between_experts():
    given = task("nvfp4:scale=given,experts=masked", "normal/5x20x64/bf16/0")
    live = given.counts > 0
    ratios = (given.tensor_scale * 2688 / given.amaxes)[live]
    assert ratios.min() < 0.9 and ratios.max() > 1.1 and len(ratios.unique()) == len(ratios)
    assert {0, 20} < set(given.counts.tolist()) and given.x[~live].isnan().any()


def test_under_a_scale_that_is_too_small_saturation_is_valid_and_nan_is_not():
    x, scales = torch.tensor([[1000.0, -1000.0, 3.0]]), torch.ones(1, 1)
    verdicts = []
    for codes in ([126, 254, 68], [127, 255, 68]):
        save_file({"x": x, "scales": scales, "codes": torch.tensor([codes], dtype=torch.uint8)}, "out.safetensors")
        verdicts.append(samebits("judge", "out.safetensors", "--recipe", "fp8:block=row,scale=given").code)
    assert verdicts == [0, 1]


def test_idle_rows_are_not_judged():
    given = task("int8:experts=masked", "normal/3x8x64/bf16/0")
    output = reference.quantize(given, {})
    output.codes.view(-1, 64)[~given.live_rows] = 77
    output.scales[~given.live_rows] = torch.nan
    assert judge(given, output).valid
    output.codes[-1, -1] += 2
    assert not judge(given, output).valid


def stored_weight(**changes):
    """Quantized under a larger tensor scale than its own, as a weight of a fused layer is."""
    given = task("nvfp4:scale=given", "normal/8x64/bf16/1")
    output = reference.quantize(given, {})
    tensors = {"x": given.x, "codes": output.codes, "scales": output.scales, "tensor_scale": given.tensor_scale}
    save_file({name: each for name, each in (tensors | changes).items() if each is not None}, "out.safetensors")
    return given


def test_a_file_brings_its_tensor_scale_in_either_form():
    given = stored_weight()
    assert samebits("judge", "out.safetensors", "--recipe", "nvfp4:scale=given").code == 0
    finished, document = results_of("judge", "out.safetensors", "--recipe", "nvfp4")
    assert causes_in(document) == {"other-recipe"} and "scale=given" in finished.out
    stored_weight(tensor_scale=None, global_scale=given.global_scale.reshape(1))
    assert samebits("judge", "out.safetensors", "--recipe", "nvfp4:scale=given").code == 0


@pytest.mark.parametrize(
    ("scale", "words"),
    [
        (None, "needs a tensor named tensor_scale or global_scale"),
        (torch.zeros(()), "positive and invertible"),
        (torch.ones(3), "one value for each row or expert"),
        (torch.tensor(1), "must hold floats"),
    ],
)
def test_an_operand_that_cannot_be_right_is_one_line(scale, words):
    stored_weight(tensor_scale=scale)
    assert_usage_error(samebits("judge", "out.safetensors", "--recipe", "nvfp4:scale=given"), words)


@pytest.mark.parametrize(
    "recipe",
    [
        "nvfp4:rule=static6,block=1x16,scale=given,experts=offsets",
        "nvfp4:rule=static6,block=1x16,scale=row",
        "fp8:block=tensor,pow2=false,element=e4m3fnuz,experts=masked",
        "int4:rule=minmax,block=1x32,scale=given",
    ],
)
def test_a_recording_keeps_them(recipe):
    cases = "rows,classic/6x64/bf16/0"  # The input of the second is stored.
    assert (
        samebits("record", "reference", "--recipe", recipe, "--cases", cases, "-o", "saved", "--in-process").code == 0
    )
    finished, document = results_of("compare", "saved", "reference", "--in-process")
    assert finished.code == 0 and {result["verdict"] for result in document["results"]} == {"identical"}


@pytest.mark.usefixtures("_kernels")
@pytest.mark.parametrize(
    ("kernel", "recipe", "cause", "most_elements"),
    [
        ("calibrated_scale_makes_nan", "nvfp4:scale=given", "scale-overflow", 16),
        ("first_experts_scale", "nvfp4:scale=given,experts=masked", "given-scale", 32),
        ("first_row_in_the_last_expert", "nvfp4:scale=given,experts=offsets", "expert-offsets", 64),
        ("static_int8_wraps", "int8:scale=given", "no-saturation", 2),
        ("zero_point_truncated", "int4:rule=minmax,block=1x32", "zero-point-rounding", 32),
        ("fake_ties_by_argmin", "mxfp4", "tie-rule", 32),
    ],
)
@pytest.mark.slow
def test_a_finding_is_shrunk_with_its_operands_replayed_and_scripted(kernel, recipe, cause, most_elements):
    spec = f"kernels.py:{kernel}"
    cases = "normal/128x256/bf16/0,normal/128x256/fp16/0"
    _, document = results_of("check", spec, "--recipe", recipe, "--cases", cases, "--in-process")
    (result,) = (r for r in document["results"] if r["reproducer"] and r["causes"][0]["id"] == cause)
    assert load_file(result["reproducer"])["x"].numel() <= most_elements

    _, again = results_of("replay", result["reproducer"], "--backend", spec, "--in-process")
    assert causes_in(again) == {cause}
    assert samebits("replay", result["reproducer"], "--backend", "reference", "--in-process").code == 0
    script = subprocess.run([sys.executable, result["script"]], capture_output=True, text=True)
    assert script.stderr.splitlines()[-1].startswith("AssertionError: "), script.stderr


@pytest.mark.usefixtures("_kernels")
def test_a_fake_quantizers_scales_and_codes_are_not_exposed():
    arguments = ("--recipe", "mxfp4", "--cases", "normal/8x64/bf16/0", "--in-process")
    finished, document = results_of("compare", "kernels.py:fake", "reference", *arguments)
    stages = {stage["field"]: stage["exposed"] for stage in document["results"][0]["stages"]}
    assert finished.code == 0 and stages == {"scales": False, "codes": False, "values": True}
    assert "gives only values" in finished.out


def test_a_file_of_values_is_a_fake_quantizers_output():
    given = task("int8", "normal/8x64/fp32/0")
    values = reference.dequantize(given, reference.quantize(given, {}))
    verdicts = []
    for factor in (1, 1.001):
        save_file({"x": given.x, "values": values * factor}, "out.safetensors")
        verdicts.append(samebits("judge", "out.safetensors", "--recipe", "int8").code)
    assert verdicts == [0, 1]


@pytest.mark.usefixtures("_kernels")
def test_a_function_that_cannot_be_given_a_scale_does_not_pass():
    finished = samebits("check", "kernels.py:unscaled", "--recipe", "nvfp4:scale=given", "--in-process")
    assert finished.code == 2 and "has no parameter named tensor_scale or global_scale" in finished.out


def test_a_real_tensor_gets_the_scale_of_a_perfect_calibration():
    x = task("nvfp4", "normal/8x64/bf16/0").x
    save_file({"weight": x}, "model.safetensors")
    recipe = "nvfp4:rule=static6,block=1x16,scale=given"
    assert samebits("check", "reference", "--recipe", recipe, "--input", "model.safetensors", "--in-process").code == 0
    assert reference.quantize(Task.of(Recipe.parse(recipe), x), {}).scales.max() == 126
