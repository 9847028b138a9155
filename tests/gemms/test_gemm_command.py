"""`samebits gemm`, its assertion and its pytest suite, as users meet them."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, assert_usage_error, causes_in, results_of, run_pytest, samebits
from zoo import gemm_faults, gemms

from samebits.harness import assert_gemm_conforms

ROWS = ("--a", "fp8:block=row", "--b", "fp8:block=row")
BLOCKS = ("--a", "fp8:block=1x128", "--b", "fp8:block=128x128")
PITCH = f"{ROOT}/tests/zoo/gemm_field_faults.py:scale_pitch_rounded_up_to_four"
ONE_CASE = ("--cases", "sums/16x64x96/codes/0", "--in-process", "--no-shrink")

KERNELS = """
import os
import torch

def right(a, a_scales, b, b_scales):
    return a.float() @ b.float().T * a_scales * b_scales.T

def b_first(a, a_scales, b, b_scales):
    return a.float() @ b.float().T * b_scales.T * a_scales

def right_in_bf16(a, a_scales, b, b_scales): return right(a, a_scales, b, b_scales).bfloat16()
def b_first_in_bf16(a, a_scales, b, b_scales): return b_first(a, a_scales, b, b_scales).bfloat16()

def misnamed(a, scale_a, b, b_scales): ...
def without_scales(a, b): ...
def transposed(a, a_scales, b, b_scales): return right(a, a_scales, b, b_scales).T
def integers(a, a_scales, b, b_scales): return right(a, a_scales, b, b_scales).int()
def a_pair(a, a_scales, b, b_scales): return right(a, a_scales, b, b_scales), None

def ignores_out(a, a_scales, b, b_scales, out=None): return right(a, a_scales, b, b_scales)

class Layer(torch.nn.Module):
    def forward(self, a, a_scales, b, b_scales): return right(a, a_scales, b, b_scales)
layer = Layer()

def crashes(a, a_scales, b, b_scales):
    return os.abort() if len(a) == 1 else right(a, a_scales, b, b_scales)

def centered(x, b, b_scales):
    scales = x.float().abs().amax(1, keepdim=True).clamp(min=1e-20) / 127.5
    return (x / scales).round().clamp(-128, 127) @ b.float().T * scales * b_scales.T
"""


@pytest.fixture(autouse=True)
def _kernels(_own_folder):
    Path("k.py").write_text(KERNELS)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("k.py:misnamed", *ROWS), ("scale_a", "a_scales")),
        (("k.py:without_scales", *ROWS), ("no parameter named a_scales",)),
        (("k.py:right",), ("--a", "--b")),
        (("k.py:right", "--a", "fp8:block=128x1", "--b", "fp8"), ("along K",)),
        (("k.py:right", "--a", "bf16", "--b", "int8:experts=masked"), ("experts=", "recipe of a")),
        (("k.py:right,b.packed=low", *ROWS), ("b.packed=low", "4-bit")),
        (("k.py:right,multiple=0", *ROWS), ("multiple",)),
        (("k.py:right", *ROWS, "--cases", "sums/16x64/codes/0"), ("not a GEMM case",)),
        (("k.py:right", *ROWS, "--cases", "sums/16x999999x64/codes/0"), ("262,144",)),
        (("k.py:right", *ROWS, "--emulate", "blackwell"), ("cannot be emulated",)),
        (("torch", "--a", "mxfp6", "--b", "mxfp6"), ("does not offer", "int8 @ int8")),
        (("torhc",), ("did you mean torch",)),
    ],
)
def test_bad_usage_gets_one_line(arguments, words):
    assert_usage_error(samebits("gemm", *arguments, *([] if "--emulate" in arguments else ["--in-process"])), *words)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        ("transposed", "here (16, 64), not (64, 16)"),
        ("integers", "not torch.int32"),
        ("a_pair", "not tuple"),
        ("ignores_out", "leaves that unwritten"),
    ],
)
def test_a_result_of_the_wrong_form_is_named(function, words):
    finished, document = results_of("gemm", f"k.py:{function}", *ROWS, *ONE_CASE)
    assert (finished.code, causes_in(document)) == (1, {"output-form"}) and words in finished.out


def test_a_finding_is_shrunk_replayed_and_shown_without_samebits():
    finished = samebits("gemm", PITCH, *BLOCKS, "--cases", "sums/64x512x1152/codes/0", "--in-process")
    replay = shlex.split(re.search(r"Rerun: samebits (.*)", finished.out)[1])
    again = samebits(*replay, "--in-process")
    assert (finished.code, again.code) == (1, 1) and "[misplaced-scales]" in again.out
    assert Path(replay[1]).stat().st_size < 200_000
    mended = samebits("replay", replay[1], "--backend", f"{ROOT}/tests/zoo/gemms.py:dequantize_first", "--in-process")
    assert mended.code == 0
    script = re.search(r"Standalone script: (.*)", finished.out)[1]
    shown = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert "AssertionError: output [0, " in shown.stderr


@pytest.mark.slow
def test_a_finding_can_be_allowed_or_marked_as_known():
    selection = {"cases": "sums/16x256x384/codes/0", "out": None}
    with pytest.raises(AssertionError, match=r'pass allow="misplaced-scales"') as failure:
        assert_gemm_conforms(PITCH, *gemms.FP8_BLOCKS, **selection)
    assert_gemm_conforms(PITCH, *gemms.FP8_BLOCKS, allow="misplaced-scales", **selection)
    Path("samebits-known.toml").write_text(re.search(r"(?s)\[\[difference]].*witness = .*?}", str(failure.value))[0])
    call = f"assert_gemm_conforms({PITCH!r}, *{gemms.FP8_BLOCKS}, **{selection})"
    Path("test_it.py").write_text(f"from samebits.harness import assert_gemm_conforms\ndef test_it(): {call}\n")
    assert "1 xfailed" in run_pytest("test_it.py").stdout


def test_the_assertion_takes_a_functions_options():
    selection = {"cases": "16x32x128", "out": None}
    assert_gemm_conforms(gemms.mxfp4_packed, "mxfp4", "mxfp4", a_packed="low", b_packed="low", **selection)
    with pytest.raises(AssertionError, match="nibble-order"):
        assert_gemm_conforms(gemm_faults.high_nibble_first, *gemms.W4A16, b_packed="low", **selection)
    assert_gemm_conforms(gemm_faults.high_nibble_first, *gemms.W4A16, b_packed="high", **selection)


def test_a_module_is_called_by_the_parameters_of_its_forward():
    assert samebits("gemm", "k.py:layer", *ROWS, *ONE_CASE).code == 0


def test_a_script_finds_what_the_kernels_file_imports():
    Path("src").mkdir()
    Path("src/neighbour.py").write_text(KERNELS)
    Path("src/mine.py").write_text(
        "from neighbour import right\ndef twice(a, a_scales, b, b_scales): return 2 * right(a, a_scales, b, b_scales)"
    )
    finished = samebits("gemm", "src/mine.py:twice", *ROWS, "--cases", "sums/4x8x16/codes/0", "--in-process")
    script = re.search(r"Standalone script: (.*)", finished.out)[1]
    assert "AssertionError: output" in subprocess.run([sys.executable, script], capture_output=True, text=True).stderr


def test_two_valid_gemms_are_told_apart():
    arguments = ("gemm", "k.py:right", "k.py:b_first", *ROWS, "--cases", "normal/16x64x128/codes/0", "--in-process")
    finished, document = results_of(*arguments)
    assert (finished.code, causes_in(document)) == (0, {"order-of-scales"})
    assert samebits(*arguments, "--require", "identical").code == 1


def test_probes_tell_them_apart_where_normal_data_does_not():
    arguments = (
        "gemm",
        "k.py:right_in_bf16",
        "k.py:b_first_in_bf16",
        *ROWS,
        "--cases",
        "normal/2x8x64/codes/0",
        "--in-process",
    )
    finished, document = results_of(*arguments, "--require", "identical")
    assert (finished.code, causes_in(document)) == (1, {"order-of-scales"})
    assert [stage["differing"] for result in document["results"] for stage in result["stages"]] == [0]


def test_a_layer_with_another_rule_is_told_which():
    finished = samebits("gemm", "k.py:centered", "--a", "int8", "--b", "int8", *ONE_CASE)
    assert "--a int8:rule=centered" in finished.out and "[other-recipe]" in finished.out
    assert samebits("gemm", "k.py:centered", "--a", "int8:rule=centered", "--b", "int8", *ONE_CASE).code == 0


def test_a_crash_costs_its_case_alone():
    finished, document = results_of("gemm", "k.py:crashes", *ROWS, "--cases", "normal", "--suite", "quick")
    assert finished.code == 1 and [result["verdict"] for result in document["results"]] == ["valid", "error"]


def test_shards_merge_into_every_kind_of_report():
    arguments = ("gemm", PITCH, *BLOCKS, "--cases", "16x256x384", "--in-process", "--no-shrink")
    for shard in (1, 2):
        samebits(*arguments, "--shard", f"{shard}/2", "--json", f"{shard}.json")
    finished = samebits("merge", "1.json", "2.json", "--html", "r.html", "--junit", "r.xml", "--markdown", "r.md")
    assert finished.code == 1 and finished.out.splitlines()[-2:] == samebits(*arguments).out.splitlines()[-2:]
    assert all("padded to a multiple of 4" in Path(name).read_text() for name in ("r.html", "r.xml", "r.md"))
    samebits("check", "reference", "--recipe", "int8", "--cases", "zeros", "--in-process", "--json", "q.json")
    assert_usage_error(samebits("merge", "1.json", "q.json"), "each kind on its own")


@pytest.mark.slow
def test_the_pytest_suite_takes_a_function():
    options = ("--samebits-gemm", "k.py:right", "--samebits-product", "fp8:block=row @ fp8:block=row")
    finished = run_pytest("--pyargs", "samebits.harness", "-k", "gemm and right", "-rp", *options)
    assert finished.returncode == 0, finished.stdout
    assert re.findall(r"test_gemm_pairs\[(.*)]", finished.stdout) == [
        "gemm-fp8-row-fp8-row-k.py-right-judge",
        "gemm-fp8-row-fp8-row-torch-k.py-right",
        "gemm-fp8-row-fp8-row-torchao-k.py-right",
    ]


@pytest.mark.slow
def test_every_library_that_needs_no_gpu_runs_with_its_known_defects_alone():
    required = "torch,bitsandbytes,torchao,fouroversix"
    finished = samebits("gemm", "--cases", "normal", "--require-backends", required, "--no-shrink")
    assert finished.code == 0, finished.out
