"""The verdict comes first, and a default run spends its time where it tells most. No test here reads a clock."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import tuned_kernels
from safetensors.torch import save_file
from support import ROOT, assert_usage_error, causes_in, check_run, results_of, samebits, task

from samebits.backends import Recipe
from samebits.cases.case import Case
from samebits.cases.suites import SUITES
from samebits.harness.subjects import pace
from samebits.harness.subjects.outcome import Outcome
from samebits.harness.trials.budget import Budget
from samebits.reports.model import Skip

TUNED = ROOT / "tests" / "tuned_kernels.py"
FP8 = Recipe.parse("fp8")
USUAL = Case.parse("normal/128x384/bf16/0")
ONE_CASE = ("--cases", "normal/4x256/bf16/0")


def timed_at(monkeypatch, *seconds):
    """A subject whose calls on the usual case have taken these times."""
    subject = SimpleNamespace(pace=pace.Pace())
    for each in seconds:
        clock = SimpleNamespace(perf_counter=iter((0, each)).__next__, thread_time=lambda: 0)
        monkeypatch.setattr(pace, "time", clock)
        subject.pace.timed(task(FP8, USUAL.id), lambda: Outcome(outputs=(None,)))
    return subject


def shapes_reached(subject):
    budget = Budget(FP8, "cpu")
    cases = SUITES["models"].cases(FP8, 0, False)
    return {case.shape for case in cases if not budget.reason_to_leave_out(case, "quantize", [subject])}


def test_a_slow_kernel_gets_fewer_and_smaller_cases(monkeypatch):
    fast, slow = timed_at(monkeypatch, 1e-4, 1e-4), timed_at(monkeypatch, 0.8, 0.8)
    assert {(1, 7168), (33, 2048), (1, 28672)} <= shapes_reached(slow) < shapes_reached(fast)
    assert next(Budget(FP8, "cpu").forms_of(USUAL, [slow])).shape == (16, 384)
    assert next(Budget(FP8, "cpu").forms_of(USUAL, [fast])) == USUAL


def test_a_compilation_does_not_make_a_kernel_slow(monkeypatch):
    assert not timed_at(monkeypatch, 30).pace.is_slow(FP8)
    assert not timed_at(monkeypatch, 30, 1e-3).pace.is_slow(FP8)


def test_a_run_that_has_failed_on_ordinary_data_leaves_out_large_cases_and_says_so():
    run = check_run(tuned_kernels.inverted, "fp8")
    left_out = [result for result in run.results if result.skip is Skip.NOT_RUN]
    assert run.exit_code == 1 and all("--suite thorough" in result.reason for result in left_out)
    assert "activations/8320x2048/bf16/0" in {result.case for result in left_out}


@pytest.mark.slow
def test_the_verdict_is_shown_and_stored_before_its_cause_and_survives_an_interrupt():
    command = ["check", f"{TUNED}:hangs_in_diagnosis", "--recipe", "int8:block=1x128", *ONE_CASE, "--json", "r.json"]
    process = subprocess.Popen(
        [sys.executable, "-m", "samebits", *command],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while process.poll() is None and not Path("r.json").exists():
        time.sleep(0.05)
    assert causes_in(json.loads(Path("r.json").read_text()), "wrong") == {"undiagnosed"}
    process.send_signal(signal.SIGINT)
    out, err = process.communicate(timeout=60)
    assert process.returncode == 130 and "First failure" in err and "[undiagnosed]" in out
    assert causes_in(json.loads(Path("r.json").read_text()), "wrong") == {"undiagnosed"}


def test_a_shard_without_work_passes_and_merges():
    arguments = ("check", f"{TUNED}:fp8", "--recipe", "fp8", *ONE_CASE, "--in-process")
    finished = [samebits(*arguments, "--shard", f"{part}/2", "--json", f"{part}.json") for part in (1, 2)]
    assert [each.code for each in finished] == [0, 0] and any("has none" in each.out for each in finished)
    assert samebits("merge", "1.json", "2.json").code == 0


def test_a_corrupt_gzip_file_gets_one_line_and_is_kept():
    arguments = ("check", f"{TUNED}:fp8", "--recipe", "fp8", *ONE_CASE, "--in-process", "--json", "r.json.gz")
    assert samebits(*arguments).code == 0
    whole = Path("r.json.gz").read_bytes()
    for damaged in (whole[:40], whole[:12] + b"\xff" * 40 + whole[52:]):
        Path("r.json.gz").write_bytes(damaged)
        assert_usage_error(samebits("merge", "r.json.gz"), "r.json.gz")
        assert_usage_error(samebits(*arguments), "r.json.gz")
        assert Path("r.json.gz").read_bytes() == damaged


def rerun_line(finished):
    return next(line for line in finished.out.splitlines() if line.startswith("Rerun: ")).split()[2:]


@pytest.mark.parametrize("where", [(), ("--in-process",)])
def test_a_kernel_that_changes_the_folder_keeps_its_rerun_line(where):
    folder = Path.cwd()
    finished = samebits("check", f"{TUNED}:changes_folder", "--recipe", "fp8", *ONE_CASE, *where)
    assert Path.cwd() == folder and "[inverse-scales" in samebits(*rerun_line(finished), "--in-process").out


def test_ones_own_tensor_gets_a_rerun_line_without_a_reproducer():
    save_file({"w": torch.randn(4, 256)}, "own.safetensors")
    arguments = ("--recipe", "fp8", "--input", "own.safetensors", "--no-shrink", "--in-process")
    again, document = results_of(*rerun_line(samebits("check", f"{TUNED}:inverted", *arguments)), "--in-process")
    assert (again.code, causes_in(document)) == (1, {"inverse-scales"})


def test_numpys_warnings_are_not_shown(recwarn):
    assert samebits("check", f"{TUNED}:warns_in_numpy", "--recipe", "fp8", *ONE_CASE, "--in-process").code == 0
    assert not [warning for warning in recwarn if issubclass(warning.category, RuntimeWarning)]
