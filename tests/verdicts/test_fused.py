"""Kernels that compute SiLU-mul, RMSNorm or a Hadamard transform before they quantize."""

import subprocess
import sys
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from fused_steps import intermediate
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support import ROOT, assert_usage_error, causes_in, results_of, samebits, task
from torch.nn import functional
from zoo.fused import sylvester

from samebits.backends import Recipe, reference
from samebits.backends.spec.families import RECIPE_FAMILIES, conflict_in
from samebits.backends.spec.intermediate import Intermediate, transformed
from samebits.cases.suites import family_names
from samebits.harness.judge import judge
from samebits.harness.judge.fused.intervals import bounds

KERNELS = """
from zoo.fused import CORRECT_FUSED
from zoo.fused_faults import FUSED_FAULTS

globals().update({kernel.__name__: kernel() for kernel in CORRECT_FUSED})
globals().update({fault.name.replace("-", "_"): fault.kernel() for fault in FUSED_FAULTS})

def no_eps(x, weight):
    raise AssertionError
"""
SILU = "fp8:before=silu-mul"
RMS = "fp8:block=row,before=rmsnorm"
HADAMARD = "nvfp4:before=hadamard"


@pytest.fixture(autouse=True)
def _kernels(_own_folder, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    Path("fused_kernels.py").write_text(KERNELS)


@st.composite
def fused_recipes(draw):
    family = draw(st.sampled_from(["nvfp4", "nvfp4", "mxfp4", "mxfp8", "fp8", "fp8", "int8", "int4"]))
    values = {key: option.listed for key, option in RECIPE_FAMILIES[family].options.items() if option.listed}
    values["before"] = values["before"][1:]
    if "tensor" in values["block"]:
        values["block"] = ("1x128", "row", "tensor", "column", "32x1", "8x24")
    chosen = {key: draw(st.sampled_from(listed)) for key, listed in values.items()}
    assume(not conflict_in(chosen))
    return Recipe.parse(f"{family}:" + ",".join(map("=".join, chosen.items())))


@settings(max_examples=500)
@given(fused_recipes(), st.data())
@pytest.mark.slow
def test_no_placement_and_no_order_of_summation_is_accused(recipe, data):
    def choose(options):
        return options[data.draw(st.integers(0, len(options) - 1))]

    parts = family_names(recipe), ["32x128", "64x256", "37x201"], ["bf16", "fp16", "fp32"], range(1000)
    given = task(recipe, "/".join(str(choose(part)) for part in parts))
    assume(not given.unsupported())
    output = reference.quantize(replace(given, intermediate=Intermediate(intermediate(given, choose), "")), {})
    assert judge(given, output).valid


def test_the_transforms_are_what_torch_computes():
    silu, rms, rotation = (task(recipe, "normal/5x128/fp32/0") for recipe in (SILU, RMS, "mxfp4:before=hadamard"))
    gate, up = silu.x.chunk(2, dim=1)
    torch.testing.assert_close(silu.values, functional.silu(gate) * up)
    torch.testing.assert_close(rms.values, functional.rms_norm(rms.x, (128,), rms.weight, rms.eps))
    runs = rotation.x.view(-1, 32) * rotation.signs
    torch.testing.assert_close(rotation.values.view(-1, 32), runs @ sylvester(32, runs) / 32**0.5)


def test_the_bounds_of_a_hadamard_transform_hold_its_exact_sums():
    given = task(HADAMARD, "cancelling/8x64/fp32/0")
    low, high = (end.view(-1, 16).tolist() for end in bounds(given, "(x@H)/sqrt(n)"))
    for number, run in enumerate((given.x.view(-1, 16) * given.signs).tolist()):
        for column in range(16):
            exact = sum(Fraction(value) * (-1) ** (row & column).bit_count() for row, value in enumerate(run)) / 4
            assert low[number][column] <= exact <= high[number][column]


@pytest.mark.parametrize(("recipe", "placement"), [(SILU, "silu(g)*u"), (HADAMARD, "(x@H)/sqrt(n)")])
@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_on_the_cases_that_aim_at_ties_the_transform_is_exact(recipe, placement, dtype):
    low, high = bounds(task(recipe, f"ties/128x256/{dtype}/0"), placement)
    assert (low == high).double().mean() > 0.99


def test_the_placements_really_differ_and_each_is_valid_only_as_a_whole():
    given = task(SILU, "normal/64x256/bf16/0")
    once, twice = (reference.quantize(given, {"placement": each}) for each in ("T(silu(g)*u)", "T(T(silu(g))*u)"))
    assert 0.01 < (once.codes != twice.codes).double().mean() < 0.05
    assert [judge(given, output).placement for output in (once, twice)] == ["T(silu(g)*u)", "T(T(silu(g))*u)"]
    mixed = {name: torch.cat((once.fields()[name][:32], twice.fields()[name][32:])) for name in ("codes", "scales")}
    save_file({"x": given.x, **mixed}, "out.safetensors")
    assert causes_in(results_of("judge", "out.safetensors", "--recipe", SILU)[1]) == {"mixed-placement"}


def test_one_code_that_is_a_step_off_is_found_behind_each_transform():
    for recipe in (SILU, RMS, "mxfp8:before=hadamard"):
        given = task(recipe, "normal/16x256/bf16/0")
        output = reference.quantize(given, {})
        output.codes[3, 7] ^= 2
        assert judge(given, output).layers[0].wrong.tolist() == [3 * given.grid.across]


@pytest.mark.parametrize(
    ("kernel", "recipe", "placement"),
    [
        ("SiluUnfused", SILU, "T(T(silu(g))*u)"),
        ("RmsFp8", RMS, "T(T(x*r)*w)"),
        ("HadamardMxfp4", "mxfp4:rule=rceil,before=hadamard", "x@T(H/sqrt(n))"),
    ],
)
@pytest.mark.slow
def test_explain_gives_the_placement(kernel, recipe, placement):
    finished, document = results_of("explain", f"fused_kernels.py:{kernel}", "--recipe", recipe, "--in-process")
    (found,) = document["explanations"]
    assert finished.code == 0, finished.out
    assert [(s["value"], s["alternatives"]) for s in found["settings"] if s["knob"] == "placement"] == [(placement, [])]


@pytest.mark.slow
def test_a_kernel_that_skips_a_rounding_is_a_named_dialect_of_the_unfused_steps():
    pair = "fused_kernels.py:SiluFp8", "fused_kernels.py:SiluUnfused"
    arguments = "--recipe", SILU, "--cases", "normal/16x256/bf16/0", "--require", "valid", "--in-process"
    finished, document = results_of("compare", *pair, *arguments)
    ((cause,),) = (result["causes"] for result in document["results"])
    assert finished.code == 0 and (cause["id"], cause["verdict"]) == ("placement", "dialect")
    assert cause["shows"] == dict(zip(pair, ("silu(g)*u", "T(T(silu(g))*u)"), strict=True))


def test_the_report_says_how_many_elements_had_a_choice():
    arguments = "--recipe", "mxfp8:rule=rceil,before=rmsnorm", "--cases", "normal/64x8192/bf16/0", "--in-process"
    finished, document = results_of("check", "fused_kernels.py:RmsMxfp8", *arguments, "--verbose")
    (result,) = document["results"]
    assert result["elements"] == 64 * 8192 and 0 < result["choices"] < result["elements"] / 100
    assert f"a choice of codes for {result['choices']:,} of 524,288 elements" in finished.out


@pytest.mark.parametrize(
    ("kernel", "recipe", "case", "cause", "largest"),
    [
        ("halves_swapped", SILU, "normal/8x256/bf16/0", "swapped-halves", (1, 256)),
        ("eps_outside_the_root", RMS, "near-eps/8x64/bf16/0", "misplaced-eps", (1, 64)),
        ("one_sign_wrong", HADAMARD, "normal/8x64/bf16/0", "hadamard-signs", (1, 16)),
    ],
)
@pytest.mark.slow
def test_a_finding_is_shrunk_with_what_the_transform_mixes_and_replays(kernel, recipe, case, cause, largest):
    spec = f"fused_kernels.py:{kernel}"
    _, document = results_of("check", spec, "--recipe", recipe, "--cases", case, "--in-process")
    (result,) = document["results"]
    stored = load_file(result["reproducer"])
    assert causes_in(document) == {cause} and all(map(int.__le__, stored["x"].shape, largest))
    assert set(Recipe.parse(recipe).operands) <= stored.keys()
    assert samebits("replay", result["reproducer"], "--backend", spec, "--in-process").code == 1
    assert samebits("judge", result["reproducer"], "--recipe", recipe).code == 1
    script = subprocess.run([sys.executable, result["script"]], capture_output=True, text=True)
    assert "AssertionError" in script.stderr, script.stderr


@pytest.mark.parametrize("recipe", [RMS, "nvfp4:rule=static6,block=16x1,before=hadamard,rounding=stochastic"])
def test_a_recording_keeps_the_operands(recipe):
    arguments = "--recipe", f"{recipe},pow2=false,element=e4m3" if recipe == RMS else recipe, "--in-process"
    assert samebits("record", "reference", *arguments, "--cases", "rows,classic/16x64/bf16/0", "-o", "saved").code == 0
    finished, document = results_of("compare", "saved", "reference", "--in-process")
    assert finished.code == 0 and len(document["results"]) == 2


def stored_norm(**changes):
    given = task(RMS, "normal/4x64/bf16/0")
    output = reference.quantize(given, {"placement": "T(T(x*r)*w)"})
    tensors = {"x": given.x, "weight": given.weight, "eps": torch.tensor([given.eps]), **output.fields()} | changes
    save_file({name: each for name, each in tensors.items() if each is not None}, "out.safetensors")
    return samebits("judge", "out.safetensors", "--recipe", RMS)


def test_a_file_brings_its_weight_and_eps():
    assert stored_norm().code == 0
    assert stored_norm(eps=torch.tensor(0.5)).code == 1
    assert_usage_error(stored_norm(eps=None), "needs a tensor named eps")
    assert_usage_error(stored_norm(eps=torch.tensor(-1.0)), "eps must be finite and not negative")
    assert_usage_error(stored_norm(weight=torch.ones(3)), "weight must hold 64 floats")


@pytest.mark.slow
def test_what_cannot_be_meant_is_one_line():
    check = "check", "reference", "--in-process", "--recipe"
    assert_usage_error(samebits(*check, "fp8:block=1x24,before=hadamard"), "power of two")
    assert_usage_error(samebits(*check, "mxfp8:block=32x1,experts=masked,before=hadamard"), "idle")
    assert_usage_error(samebits(*check, "codebook:before=rmsnorm"), "before")
    assert "no parameter named eps" in samebits("check", "fused_kernels.py:no_eps", *check[2:], RMS).out


def test_a_users_own_tensor_gets_a_weight_and_signs_of_one():
    save_file({"w": torch.randn(16, 256, generator=torch.Generator().manual_seed(0)).bfloat16()}, "w.safetensors")
    for kernel, recipe in (("SiluFp8", SILU), ("RmsFp8", RMS), ("HadamardNvfp4", HADAMARD)):
        arguments = "--recipe", recipe, "--input", "w.safetensors", "--in-process"
        assert samebits("check", f"fused_kernels.py:{kernel}", *arguments).code == 0


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("recipe", [SILU, RMS, HADAMARD])
def test_the_references_transform_is_the_same_on_both_devices(recipe):
    here, there = (task(recipe, "normal/128x256/bf16/0", device) for device in ("cpu", "cuda"))
    assert torch.equal(transformed(here), transformed(there).cpu())
