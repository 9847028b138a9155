import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support import KERNELS, assert_usage_error, causes_in, results_of, samebits, task
from user_kernels import correct, inverted

from samebits.backends import UsageError, reference
from samebits.backends.registry import backend_names
from samebits.cases.suites import SUITES
from samebits.harness import assert_conforms, assert_same_bits

ONE_CASE = ("--recipe", "fp8", "--cases", "ties/4x256/fp32/0", "--in-process")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("compare reference torchoa", ["torchoa", "did you mean torchao"]),
        ("compare reference torchao --recipe nvfp5", ["nvfp4"]),
        ("compare reference torchao --recipe nvfp4:rules=mse", ["did you mean rule"]),
        ("compare reference torchao --recipie nvfp4", ["--recipe"]),
        ("compare reference torchao --suite clasic", ["classic"]),
        ("compare reference torchao --suite classic --recipe fp8", ["classic suite is for nvfp4"]),
        ("compare reference torchao --cases tie", ["ties"]),
        ("compare reference torchao --require same", ["identical"]),
        ("compare reference torchao --shard 3/2", ["I/N"]),
        ("compare reference Reference", ["named twice"]),
        ("compare reference paddle --in-process", ["paddle cannot run here", "To install"]),
        ("compare reference,dialect=torchoa torchao --in-process", ["torchao"]),
        ("compare reference torchao,fast=true --in-process", ["'fast'", "version"]),
        ("comapre reference torchao", ["compare"]),
        ("--recipe nvfp4 check reference", ["after the command"]),
        ("check missing.py:quantize --recipe fp8 --in-process", ["no such file"]),
        (f"check {KERNELS}:corect --recipe fp8 --in-process", ["did you mean correct"]),
        (f"check {KERNELS}:correct", ["--recipe"]),
        (f"check {KERNELS}:correct,packed=low --recipe fp8 --in-process", ["4-bit"]),
        ("check reference --json .", ["is a folder"]),
        ("replay nothing.safetensors", ["no such file"]),
        ("merge nothing.json", ["nothing.json"]),
    ],
)
def test_a_mistake_gets_one_line_and_exit_2(arguments, words):
    assert_usage_error(samebits(*arguments.split()), *words)


def test_letter_case_and_dashes_do_not_matter():
    finished, document = results_of(
        "compare",
        "Reference",
        "INHOUSE-Triton",
        "--Recipe",
        "MXFP4:Rule=FLOOR",
        "--cases",
        "Signed_Zeros",
        "--in_process",
    )
    assert (finished.code, document["verdict"]) == (0, "identical")
    assert document["results"][0]["backends"] == ["reference", "inhouse_triton"]


def test_a_run_that_compared_nothing_does_not_pass():
    finished = samebits("check", f"{KERNELS}:declines", *ONE_CASE)
    assert finished.code == 2 and "not today" in finished.out and "NOTHING WAS COMPARED" in finished.out


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        ("wrong_keys", "expected a dict with codes, scales; got the keys q, scales"),
        ("a_long_tuple", "say what they are, as in returns="),
        ("float_codes", "codes that are floats must be values of E4M3"),
        ("double_scales", "scales must be float32"),
        ("transposed_scales", "must have shape (4, 2), not (2, 4); it is valid if you declare scales=transposed"),
    ],
)
def test_a_malformed_output_is_told_what_was_expected(function, expected):
    finished, document = results_of("check", f"{KERNELS}:{function}", *ONE_CASE)
    assert (finished.code, document["verdict"]) == (1, "error") and expected in finished.out


@pytest.mark.parametrize(
    "spec", [f"{KERNELS}:transposed_scales,scales=transposed", "user_kernels:inverted,Inverse=TRUE,dtypes=fp32"]
)
def test_options_declare_a_native_form(spec):
    assert samebits("check", spec, *ONE_CASE).code == 0


@pytest.mark.parametrize(("require", "code"), [("identical", 1), ("equivalent", 0), ("valid", 0)])
def test_require(require, code):
    arguments = ("--recipe", "mxfp4:rule=floor", "--cases", "signed-zeros", "--require", require, "--in-process")
    finished, document = results_of("compare", "reference", "reference,negative-zero=dropped", *arguments)
    assert (finished.code, document["verdict"], causes_in(document)) == (code, "equivalent", {"negative-zero"})


def test_judge_reads_a_file_from_any_language():
    given = task("mxfp4:rule=rceil", "normal/8x64/bf16/0")
    output = reference.quantize(given, {})
    save_file({"x": given.x, "codes": output.codes, "scales": output.scales}, "out.safetensors")
    assert samebits("judge", "out.safetensors", "--recipe", "mxfp4:rule=rceil").code == 0
    by_default = samebits("judge", "out.safetensors", "--recipe", "mxfp4")
    assert by_default.code == 1 and "fits mxfp4:rule=rceil exactly" in by_default.out
    assert_usage_error(samebits("judge", "out.safetensors", "--recipe", "nvfp4"), "scales must have shape (8, 4)")
    assert_usage_error(samebits("judge", "out.safetensors"), "--recipe")


def test_assertions_in_a_users_own_tests():
    assert_conforms(correct, "fp8", cases="ties,tiny")
    assert_conforms(inverted, "fp8", cases="ties", inverse=True, dtypes=[torch.bfloat16, torch.float32])
    assert_same_bits(correct, "reference,scale-order=b/Q,element-order=x/s", "fp8", cases="boundaries")
    assert_same_bits(correct, "reference", "fp8", cases="boundaries", require="valid")
    with pytest.raises(AssertionError, match=r"correct computes the scale as amax / 448; reference computes"):
        assert_same_bits(correct, "reference", "fp8", cases="boundaries")
    with pytest.raises(AssertionError, match="the scales are inverted; if that is meant, declare inverse=true"):
        assert_conforms(inverted, "fp8", cases="ties")
    with pytest.raises(AssertionError, match="NOTHING WAS COMPARED"):
        assert_conforms(correct, "fp8", cases="ties/3x5/bf16/0")
    with pytest.raises(UsageError, match="did you mean packed"):
        assert_conforms(correct, "fp8", pack="low")


@pytest.mark.parametrize(
    ("suite", "operations"),
    [
        ("mxfp8-layouts", {"quantize", "round-trip"}),
        ("blockwise-8bit", {"quantize", "dequantize"}),
        ("fp8-maps", {"quantize"}),
        ("experts", {"quantize"}),
    ],
)
@pytest.mark.slow
def test_the_workload_suites_are_reduced_and_labelled_on_the_cpu(suite, operations):
    if torch.cuda.is_available():
        pytest.skip("inhouse_triton is compiled here, and the nightly run has these at full size")
    finished, document = results_of("compare", "reference", "inhouse_triton", "--suite", suite, "--in-process")
    assert finished.code == 0 and "is reduced without a GPU" in finished.out
    assert {result["operation"] for result in document["results"] if result["verdict"] != "skipped"} == operations


def test_a_mismatch_fails_a_workload_suite():
    finished, document = results_of(
        "compare", "reference", "reference,element-order=x/s", "--suite", "experts", "--in-process"
    )
    assert finished.code == 1 and causes_in(document) == {"element-order"}


def test_the_help_names_every_suite():
    words = re.findall(r"[\w-]+", samebits("check", "--help").out)
    assert set(SUITES) <= set(words)


def test_fp8_map_errors_agree_with_those_measured_on_bitsandbytes_cuda_kernel():
    _, document = results_of("accuracy", "--suite", "fp8-maps", "--in-process")
    errors = {
        row["recipe"].split("map=")[1].split(",")[0]: row["mean_absolute"]
        for row in document["accuracy"]
        if row["data"] == "normal"
    }
    measured = {"e1m6": 0.207, "e2m5": 0.0298, "e3m4": 0.0091, "e4m3": 0.0180, "e5m2": 0.0357, "e6m1": 0.0704}
    assert errors == pytest.approx(
        {f"fp8-{name}": value for name, value in measured.items()} | {"dynamic": 0.0100}, rel=0.03
    )


def test_accuracy_of_the_four_over_six_papers_example():
    save_file({"w": torch.tensor([[10, 20, 30, 40.0, *[0] * 12, 2688]])}, "w.safetensors")
    _, document = results_of(
        "accuracy", "--recipe", "nvfp4:rule=static6,block=1x16", "--input", "w.safetensors", "--in-process"
    )
    (row,) = document["accuracy"]
    assert (row["mse"] * 17 / 4, row["mean_absolute"] * 17) == pytest.approx((4.328125, 5.75))
    assert row["mean_relative"] == pytest.approx((0.025 * 3 + 4 / 30) / 5)


def test_help_does_not_import_torch():
    code = "import sys, samebits.harness.cli as cli; cli.run(['--help']); assert 'torch' not in sys.modules"
    assert "compare" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("no_color", ["", "1"])
@pytest.mark.slow
def test_a_terminal_gets_colour_and_a_bar_unless_no_color_is_set(no_color):
    ours, theirs = pty.openpty()
    environment = {key: value for key, value in os.environ.items() if key != "NO_COLOR"} | {"TERM": "xterm"}
    environment |= {"NO_COLOR": no_color} if no_color else {}
    subprocess.run(
        [sys.executable, "-m", "samebits", "check", "reference", *ONE_CASE],
        stdout=theirs,
        stderr=theirs,
        env=environment,
        check=True,
    )
    shown = os.read(ours, 2**16)
    assert b"PASSED" in shown and (b"\x1b" in shown, b"starting" in shown) == (not no_color, not no_color)


@pytest.mark.slow
def test_backends_lists_every_name_with_a_reason_for_those_that_cannot_run():
    finished = samebits("backends", "--json", "backends.json")
    rows = {row["name"]: row for row in json.loads(Path("backends.json").read_text())["backends"]}
    assert finished.code == 0 and "\x1b" not in finished.out and list(rows) == backend_names()
    assert rows["reference"]["reason"] is None and "not installed" in rows["paddle"]["reason"]
