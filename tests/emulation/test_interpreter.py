"""Triton's interpreter computes what Hopper does, or the kernel is declined. It is never blamed for the interpreter."""

import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file
from support import DATA, ROOT, linux_only, results_of, same_scales, samebits

pytestmark = linux_only
KERNELS = ROOT / "tests" / "triton_kernels.py"
ON_HOPPER = DATA / "triton-operations.safetensors"
"""What `run_operation` gave on an H100, under Triton 3.6."""
CASES = ("--cases", "normal/16x256/bf16/0,zeros/4x128/fp16/0,ties/16x256/fp32/0,normal/3x200/bf16/0", "--no-shrink")

RUN_EVERY_OPERATION = """
import triton_kernels as kernels
from safetensors.torch import save_file
from samebits.harness.subjects.interpreter import interpreting
outputs, _ = interpreting(lambda: {name: kernels.run_operation(name, "cpu") for name in kernels.OPERATIONS}, True)
save_file(outputs, "interpreted.safetensors")
"""


@pytest.fixture
def interpreted(monkeypatch):
    """In the processes that the test starts."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONPATH", str(KERNELS.parent), prepend=":")


def differing(outputs):
    expected = load_file(ON_HOPPER)
    assert outputs.keys() == expected.keys()
    return [name for name in expected if not same_scales(outputs[name], expected[name])]


def test_each_operation_gives_hoppers_bits(interpreted):
    subprocess.run([sys.executable, "-c", RUN_EVERY_OPERATION], check=True)
    assert differing(load_file("interpreted.safetensors")) == []


@pytest.mark.gpu
def test_and_a_gpu_still_gives_them():
    import triton_kernels

    assert differing({name: triton_kernels.run_operation(name, "cuda") for name in triton_kernels.OPERATIONS}) == []


@pytest.mark.parametrize(
    ("kernel", "recipe"), [("quantize", "fp8"), ("fnuz", "fp8:element=e4m3fnuz"), ("selects_its_device", "fp8")]
)
def test_a_sound_kernel_passes(interpreted, kernel, recipe):
    finished = samebits("check", f"{KERNELS}:{kernel}", "--recipe", recipe, *CASES)
    assert finished.code == 0 and "ran in Triton's interpreter" in finished.out


@pytest.mark.slow
def test_also_if_it_imports_triton_only_when_it_is_called(interpreted):
    Path("late.py").write_text("def quantize(x):\n    import triton_kernels\n    return triton_kernels.quantize(x)\n")
    assert samebits("check", "late.py:quantize", "--recipe", "fp8", *CASES).code == 0


@pytest.mark.slow
def test_assembly_is_declined_with_its_line(interpreted):
    finished, document = results_of("check", f"{KERNELS}:with_assembly", "--recipe", "fp8", *CASES)
    line = next(n for n, text in enumerate(KERNELS.read_text().splitlines(), 1) if "inline_asm_elementwise" in text)
    assert finished.code == 2 and f"triton_kernels.py:{line}" in finished.out and "needs a GPU" in finished.out
    assert {result["verdict"] for result in document["results"]} == {"skipped"}


@pytest.mark.parametrize("kernel", ["insists_on_a_gpu", "falls_back_after_assembly"])
@pytest.mark.slow
def test_a_wrapper_that_needs_a_gpu_is_neither_blamed_nor_passed(interpreted, kernel):
    finished = samebits("check", f"{KERNELS}:{kernel}", "--recipe", "fp8", "--cases", "normal/16x256/bf16/0")
    assert finished.code == 2 and "needs a GPU" in finished.out


@pytest.mark.parametrize("kernel", ["with_its_own_reduction", "with_its_own_scan"])
@pytest.mark.slow
def test_a_reduction_is_declined_only_where_it_changes_its_type(interpreted, kernel):
    command = ("check", f"{KERNELS}:{kernel}", "--recipe", "fp8", "--cases")
    assert samebits(*command, "normal/2x128/fp16/0").code == 0
    finished = samebits(*command, "normal/2x128/bf16/0")
    assert finished.code == 2 and "larger makes fp32 of bf16" in finished.out


def test_a_write_outside_the_tensors_is_the_kernels_fault(interpreted):
    finished = samebits("check", f"{KERNELS}:overruns_its_scales", "--recipe", "fp8", "--cases", "normal/4x256/bf16/0")
    assert finished.code == 1 and "writes outside its tensors" in finished.out and "tl.store(S + block" in finished.out


@pytest.mark.slow
def test_a_path_that_needs_a_gpu_keeps_the_run_from_passing(interpreted):
    cases = ("--cases", "normal/16x256/bf16/0,weights/33x2048/bf16/0")
    finished = samebits("check", f"{KERNELS}:with_assembly_in_prefill", "--recipe", "fp8", *cases)
    assert finished.code == 1 and "was not tested on weights/33x2048/bf16/0" in finished.out


@pytest.mark.slow
def test_unless_only_an_empty_tensor_takes_it(interpreted):
    cases = ("--cases", "normal/16x256/bf16/0,outliers/0x128/bf16/0")
    finished = samebits("check", f"{KERNELS}:with_assembly_if_empty", "--recipe", "fp8", *cases, "--verbose")
    assert finished.code == 0 and "needs a GPU" in finished.out


@pytest.mark.slow
def test_a_release_that_cannot_be_repaired_is_declined(interpreted):
    Path("renamed.py").write_text(
        "from triton.runtime import interpreter\nfrom triton_kernels import quantize\ndel interpreter._implicit_cvt\n"
    )
    finished = samebits("check", "renamed.py:quantize", "--recipe", "fp8", *CASES)
    assert finished.code == 2 and "cannot repair the interpreter" in finished.out
