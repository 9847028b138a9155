"""Kernels as people write them get the right cause, the right harm, and advice that works."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from support import backend, causes_in, check_run, results_of, samebits

from samebits.reports.findings import findings
from samebits.reports.wording.harm import harm_of

QUICKLY = ("--in-process", "--no-shrink")


def fp8(x, largest=448, dtype=torch.float8_e4m3fn, floor=1e-10):
    scales = x.float().abs().amax(dim=-1, keepdim=True).clamp(min=floor) / largest
    return (x.float() / scales).clamp(-largest, largest).to(dtype), scales


def as_awq_does(x):
    """In the input's dtype, with unsigned codes, and a range that may leave out zero."""
    least, greatest = x.aminmax(dim=-1, keepdim=True)
    scales = (greatest - least).clamp(min=1e-5) / 15
    zero_points = (-(least / scales).round()).clamp(0, 15)
    return ((x / scales).round() + zero_points).clamp(0, 15).byte(), scales, zero_points


def by_the_range_alone(x, floor):
    least, greatest = x.float().aminmax(dim=-1, keepdim=True)
    scales = ((greatest - least) / 255).clamp(min=floor)
    zero_points = (-128 - least / scales).round().int()
    return ((x / scales).round() + zero_points).clamp(-128, 127).to(torch.int8), scales, zero_points


def causes_by_id(run):
    return {finding.cause.id: finding for finding in findings(run)}


@pytest.mark.parametrize(("recipe", "cause"), [("", "other-recipe"), (",element=e4m3fnuz", "scale-factor")])
def test_amds_fp8_is_told_its_bound(recipe, cause):
    kernel = partial(fp8, largest=224, dtype=torch.float8_e4m3fnuz)
    found = causes_by_id(check_run(kernel, f"fp8:block=row{recipe}", cases="normal/128x256/bf16/0"))
    assert found.keys() == {cause} and "bound=224" in found[cause].cause.text


@pytest.mark.parametrize("floor", [0, 1e-10])
def test_a_block_without_a_range_is_named_whatever_its_shape(floor):
    cases = "constant/128x256/bf16/0,outliers/1x1/bf16/0"
    found = causes_by_id(check_run(partial(by_the_range_alone, floor=floor), "int8:rule=minmax", cases=cases))
    assert found.keys() == {"constant-block"}


def test_unsigned_nibbles_are_named_beside_another_fault():
    found = causes_by_id(check_run(as_awq_does, "int4:rule=minmax", cases="normal/128x256/bf16/0"))
    assert "declare unsigned=true" in found["unsigned-codes"].cause.text
    assert not [cause for cause in found if cause.startswith("unexplained")]


def test_a_fault_that_is_mild_on_ordinary_data_is_graded_by_its_worst():
    cases = "uniform/128x128/fp32/0,one-signed/128x128/fp32/0"
    finding = causes_by_id(check_run(as_awq_does, "int4:rule=minmax", cases=cases, unsigned=True))["clipped-range"]
    assert finding.reach == "ordinary" and finding.harm < 0.1
    assert harm_of(finding).startswith("Serious. On blocks whose values all have one sign")


def test_what_a_valid_floor_costs_is_not_put_down_to_a_tie_rule():
    kernel = "reference,epsilon=1e-4,rounding=ties-toward-zero"
    finding = causes_by_id(check_run(kernel, "mxfp4:rule=rceil", cases="normal,gradients/16x2048/bf16/0"))["tie-rule"]
    assert harm_of(finding).startswith("None for accuracy.")


def test_the_script_for_a_block_of_zeros_passes_under_any_guard():
    source = (
        "import torch\n\n\ndef quantize(x):\n"
        "    scales = x.float().abs().amax(dim=-1, keepdim=True).clamp(min={}) / 448\n"
        "    return (x.float() / scales).clamp(-448, 448).to(torch.float8_e4m3fn), scales\n"
    )
    Path("kernel.py").write_text(source.format(0))
    samebits("check", "kernel.py:quantize", "--recipe", "fp8:block=row", "--cases", "zeros/4x128/bf16/0")
    (script,) = Path("samebits-out").glob("*zero-block.py")
    codes = []
    for floor in (0, 1e-12):
        Path("kernel.py").write_text(source.format(floor))
        codes.append(subprocess.run([sys.executable, "-B", script], capture_output=True).returncode)
    assert codes == [1, 0]


def test_no_known_difference_is_offered_for_a_kernel_that_never_gives_an_output():
    Path("raising.py").write_text("def quantize(x):\n    raise RuntimeError('no kernel image')\n")
    finished = samebits("--check", "--backend", "raising.py:quantize", "--recipe", "fp8", "--cases", "normal", *QUICKLY)
    assert finished.code == 1 and "[exception]" in finished.out and "[[difference]]" not in finished.out


WITH_A_FALLBACK = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(x):
    pass

def in_torch(x):
    scales = x.float().abs().amax(dim=-1, keepdim=True).clamp(min=1e-10) / 448
    return (x.float() / scales).clamp(-448, 448).to(torch.float8_e4m3fn), scales

def dispatch(x):
    return kernel[(1,)](x) if x.is_cuda else in_torch(x)

def quantize(x):
    return dispatch(x)
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU the function takes its other path")
@pytest.mark.parametrize(("function", "code"), [("quantize", 2), ("quantize,device=cpu", 0), ("in_torch", 0)])
def test_a_function_that_keeps_its_triton_kernel_for_a_gpu_does_not_pass_without_one(function, code, monkeypatch):
    backend("inhouse_triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    Path("fallback.py").write_text(WITH_A_FALLBACK)
    arguments = ("--recipe", "fp8:block=row", "--cases", "normal/8x256/bf16/0")
    finished, document = results_of("check", f"fallback.py:{function}", *arguments)
    assert (finished.code, causes_in(document)) == (code, set())
    assert ("bypasses its Triton kernel" in finished.out) == bool(code)
