"""Workers are really crashed, killed and hung here."""

import json
import os
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path

import pytest
import torch
from support import KERNELS, backend, results_of, samebits

from samebits.backends.machine.library import Library

CASES = ("--recipe", "fp8", "--cases", "ties/4x256/bf16/0,zeros/4x256/bf16/0,tiny/4x256/bf16/0")


@pytest.mark.parametrize(
    ("function", "cause", "text"),
    [
        ("segfaults", "crash", "SIGSEGV"),
        pytest.param("is_killed", "crash", "SIGKILL", marks=pytest.mark.slow),
        pytest.param("exits", "crash", "status 3", marks=pytest.mark.slow),
        pytest.param("hangs", "hang", "no answer in 5 s", marks=pytest.mark.slow),
        ("runs_out_of_memory", "out-of-memory", "MemoryError"),
    ],
)
def test_a_disaster_becomes_one_error_and_the_run_goes_on(function, cause, text):
    fatal = f"{KERNELS}:{function}"
    finished, document = results_of(
        "--backend", f"reference,{KERNELS}:correct,{fatal}", *CASES, "--require", "valid", "--timeout", 5
    )
    errors = [result for result in document["results"] if result["verdict"] == "error"]
    assert (finished.code, document["verdict"], len(document["results"]), len(errors)) == (1, "error", 9, 2)
    for result in errors:
        (found,) = result["causes"]
        assert (result["case"], found["id"], found["backend"]) == (
            "zeros/4x256/bf16/0",
            cause,
            fatal,
        ) and text in found["text"]
        assert "last words" in result["reason"] or cause == "out-of-memory"


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z"


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda ending: ending.name)
@pytest.mark.slow
def test_an_interrupted_run_leaves_no_process_and_keeps_its_results(ending):
    command = [sys.executable, "-m", "samebits", "check", f"{KERNELS}:hangs", *CASES, "--json", "partial.json"]
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    while process.poll() is None and not (Path("hanging.pid").exists() and Path("hanging.pid").read_text()):
        time.sleep(0.1)
    time.sleep(0.5)
    process.send_signal(ending)
    out, _ = process.communicate(timeout=60)
    time.sleep(0.5)
    assert not is_running(int(Path("hanging.pid").read_text()))
    if ending != signal.SIGKILL:
        assert process.returncode == 130 and "INTERRUPTED" in out
        assert [result["verdict"] for result in json.loads(Path("partial.json").read_text())["results"]] == ["valid"]


def install(folder, name, version, files):
    """A distribution on disk, as pip would leave it."""
    files = files | {f"{name}-{version}.dist-info/METADATA": f"Name: {name}\nVersion: {version}\n"}
    for path, text in files.items():
        Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, path).write_text(text)


@pytest.mark.parametrize(
    ("version", "code", "reason"),
    [
        ("0.9.0", "", "too old"),
        ("0.18.0", "raise OSError('libcudart.so is gone')", "broken at import: OSError: libcudart.so is gone"),
        ("0.18.0", "import os; os.abort()", "broken at import: its process was ended by SIGABRT"),
    ],
)
@pytest.mark.slow
def test_a_library_that_cannot_run_stops_no_other_and_fails_a_run_that_names_it(version, code, reason, monkeypatch):
    install("site", "torchao", version, {"torchao/__init__.py": code})
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()), os.pathsep)
    arguments = ("--backend", "reference,torchao,inhouse_triton", "--recipe", "mxfp4:rule=floor", "--cases", "ties")
    finished = samebits(*arguments)
    assert finished.code == 1 and "torchao did not run; 1 identical" in finished.out and reason in finished.out


def test_missing_and_wrong_hardware_say_which():
    assert Library("no-such-library", "x", "1", "").availability().reason == "no-such-library is not installed"
    assert Library("torch", "torch", "1", "").availability("needs a Blackwell GPU").reason == "needs a Blackwell GPU"


def test_a_required_backend_that_cannot_run_fails_the_run():
    finished = samebits(
        "--backend",
        "reference,inhouse_triton",
        "--require-backends",
        "paddle",
        "--recipe",
        "mxfp4:rule=floor",
        "--cases",
        "ties",
        "--in-process",
    )
    assert finished.code == 1 and "Required backend paddle did not run" in finished.out


@pytest.mark.slow
def test_a_package_adds_a_quantizer_through_its_entry_point(monkeypatch):
    plugin = """
from samebits.backends import Availability, Quantized
from user_kernels import correct
import torch

class Mine:
    name, device = "mine", "any"
    def availability(self): return Availability("3.0")
    def offers(self, recipe): return str(recipe) == "fp8:block=1x128,pow2=false,element=e4m3"
    def declines(self, task): return None
    def quantize(self, task):
        out = correct(task.x)
        return Quantized(out["codes"].view(torch.uint8), out["scales"])
"""
    points = "[samebits.backends]\nmine = my_plugin:Mine\nbroken = my_plugin:Missing\n"
    install("site", "my_plugin", "3.0", {"my_plugin.py": plugin, "my_plugin-3.0.dist-info/entry_points.txt": points})
    monkeypatch.setenv(
        "PYTHONPATH", os.pathsep.join([str(Path("site").absolute()), str(Path(KERNELS).parent)]), os.pathsep
    )
    finished = subprocess.run(
        [sys.executable, "-m", "samebits", "check", "mine", *CASES], capture_output=True, text=True
    )
    assert finished.returncode == 0 and "mine 3.0" in finished.stdout, finished.stderr


@pytest.mark.slow
def test_two_versions_of_one_library_from_two_environments():
    backend("torchao")
    venv.create("next", symlinks=True)
    (site,) = Path("next").glob("lib/python*/site-packages")
    # It sees this environment's packages, but another torchao version and no samebits: .pth files are not followed.
    (site / "outer.pth").write_text(str(Path(torch.__file__).parents[1]))
    install(site, "torchao", "0.19.0", {})
    arguments = ("--recipe", "mxfp8:rule=rceil,element=e4m3", "--cases", "ties,every-code")
    finished, document = results_of("compare", "torchao", "torchao,python=next/bin/python", *arguments)
    assert (finished.code, document["verdict"]) == (0, "identical")
    assert [(info["name"], info["version"]) for info in document["backends"]] == [
        ("torchao", "0.18.0"),
        ("torchao@next", "0.19.0"),
    ]


def test_a_kernel_that_does_not_compile_is_one_finding():
    finished, document = results_of("check", f"{KERNELS}:does_not_compile", "--recipe", "fp8", "--in-process")
    verdicts = [result["verdict"] for result in document["results"]]
    assert finished.code == 1 and verdicts[0] == "error" and set(verdicts[1:]) == {"skipped"}
    assert Path("attempts").read_text() == "."


def test_a_broken_context_without_a_worker_is_one_finding_and_ends_the_run(monkeypatch):
    for name in ("is_initialized", "synchronize"):  # So that they are put back.
        monkeypatch.setattr(torch.cuda, name, getattr(torch.cuda, name))
    kernel = f"{KERNELS}:breaks_cuda_when_misaligned"
    finished, document = results_of("check", kernel, "--recipe", "fp8", "--cases", "tiny", "--in-process")
    verdicts = [result["verdict"] for result in document["results"]]
    crash = verdicts.index("error")
    assert finished.code == 1 and "valid" in verdicts[:crash] and set(verdicts[crash + 1 :]) == {"skipped"}
    assert document["results"][crash]["causes"][0]["id"] == "crash-on-misaligned" and "cut short" in finished.out
