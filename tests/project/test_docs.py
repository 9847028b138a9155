import re
import runpy

import pytest
import torch
from support import ROOT, backend, causes_in, check_run, results_of
from zoo import causes

from samebits.harness.run import known_files


def test_the_generated_pages_are_up_to_date():
    for name, page in runpy.run_path(str(ROOT / "docs/generate.py"))["PAGES"].items():
        assert (ROOT / "docs" / name).read_text() == page(), "run make docs"


@pytest.mark.parametrize(("function", "found"), [("quantize", set()), ("no_epsilon", {"zero-block"})])
def test_the_worked_example(function, found, monkeypatch):
    backend("inhouse_triton")
    monkeypatch.setenv("TRITON_INTERPRET", str(int(not torch.cuda.is_available())))
    kernel, cases = f"{ROOT}/docs/examples/my_kernel.py:{function}", "signed-zeros/8x256/bf16/0,ties/8x256/fp32/0"
    finished, document = results_of("check", kernel, "--recipe", "fp8", "--cases", cases)
    assert (finished.code, causes_in(document)) == (bool(found), found)


@pytest.mark.parametrize(
    ("right", "wrong", "recipe", "case", "cause"),
    [
        ("silu_mul", "swapped", "fp8:before=silu-mul", "normal/8x256/bf16/0", "swapped-halves"),
        ("rmsnorm", "eps_outside", "fp8:before=rmsnorm", "near-eps/16x256/bf16/0", "misplaced-eps"),
        ("hadamard", "unsigned", "fp8:before=hadamard", "normal/8x256/bf16/0", "hadamard-signs"),
        ("stochastic", "two_bits", "mxfp4:rule=rceil,rounding=stochastic", "fractions/512x512/bf16/0", "few-bit-noise"),
    ],
)
@pytest.mark.slow
def test_the_worked_examples_of_fused_kernels(right, wrong, recipe, case, cause):
    kernels = runpy.run_path(str(ROOT / "docs/examples/fused_kernels.py"))
    assert check_run(kernels[right], recipe, cases=case).verdict == "valid"
    assert causes(check_run(kernels[wrong], recipe, cases=case)) == {cause}


def test_the_known_difference_in_the_manual_loads(tmp_path):
    (tmp_path / "example.toml").write_text(
        re.search(r"```toml\n(.*?)```", (ROOT / "docs/known-differences.md").read_text(), re.S)[1]
    )
    assert [entry.cause for entry in known_files.read(tmp_path / "example.toml")] == ["zero-tensor"]
