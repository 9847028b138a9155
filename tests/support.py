"""What several test files need."""

import contextlib
import io
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from samebits.backends import Recipe, Task, registry
from samebits.backends.machine.hardware import best_device
from samebits.backends.spec.formats import raw_bits
from samebits.cases.case import Case
from samebits.harness import assertions, cli

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
KERNELS = str(ROOT / "tests" / "user_kernels.py")

PINNED = {"bitsandbytes_cpu", "fouroversix_torch", "torchao", "torchao_inference", "transformer_engine_ref"}
PINNED |= {"compressed_tensors", "flashinfer_ref", "gguf", "modelopt"}
if os.environ.get("CI"):  # Elsewhere `make setup` goes on without it, since it has no wheel for an old glibc.
    PINNED.add("mlx")
if sys.platform == "linux":
    PINNED.add("inhouse_triton")

DEPLOYED_RECIPES = (
    "nvfp4:rule=static6,block=1x16,scale=given,experts=masked",
    "nvfp4:rule=static6,block=1x16,scale=row",
    "fp8:block=column,pow2=false,element=e4m3fnuz,bound=224",
    "int8:scale=given",
    "int4:rule=minmax,block=1x32",
)

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="CUDA's packages are published for Linux")


def source_files():
    return [file for folder in ("backends", "cases", "harness", "reports") for file in (ROOT / folder).rglob("*.py")]


def backend(spec):
    """The backend, or a skip that says why it cannot run. One that `make setup` installs must run."""
    loaded = registry.load(spec)
    if reason := loaded.availability().reason:
        assert loaded.name not in PINNED, f"{spec}: {reason}"
        pytest.skip(f"{spec}: {reason}")
    return loaded


def device_of(loaded):
    return best_device() if loaded.device == "any" else loaded.device


def task(recipe, source, device="cpu"):
    """From a case id, a tensor, or nested lists."""
    recipe = Recipe.parse(str(recipe))
    if isinstance(source, str):
        return Case.parse(source).task(recipe, device)
    return Task(recipe, torch.as_tensor(source, dtype=getattr(source, "dtype", torch.float32), device=device))


def same_bits(a, b):
    return a.shape == b.shape and torch.equal(raw_bits(a).cpu(), raw_bits(b).cpu())


def same_scales(a, b):
    """Bit for bit, but a NaN's sign and payload depend on the processor."""
    a, b = a.cpu(), b.cpu()
    return a.shape == b.shape and bool(((raw_bits(a) == raw_bits(b)) | (a.isnan() & b.isnan())).all())


def check_run(backend, recipe, *, suite=None, cases=(), seed=0, emulate=None, **options):
    """What `assert_conforms` finds, with nothing excused and nothing saved."""
    request = assertions._request(recipe, suite, cases, seed)
    return assertions._run([backend], request, assertions._mode(False, "valid", (), None), [], options, emulate)


@dataclass
class Finished:
    code: int
    out: str
    err: str


def samebits(*arguments):
    """The command line, in this process. Its workers are real ones."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = cli.run([str(argument) for argument in arguments])
    return Finished(code, out.getvalue(), err.getvalue())


def results_of(*arguments):
    """Runs a command and returns how it ended, with its JSON."""
    finished = samebits(*arguments, "--json", "results.json")
    assert Path("results.json").exists(), finished.err
    return finished, json.loads(Path("results.json").read_text())


def causes_in(document, verdict=None):
    causes = (cause for result in document["results"] for cause in result["causes"])
    return {cause["id"] for cause in causes if verdict in (None, cause["verdict"])}


def assert_usage_error(finished, *words):
    assert (finished.code, finished.err.count("\n")) == (2, 1), finished
    assert all(word in finished.err for word in words), finished.err


def marked(name, *more):
    """A test's parameters, marked `gpu` if the named backend needs one, so that the nightly run selects them."""
    needs_gpu = registry.load(name).device == "cuda" or name == "flashinfer_host"
    return pytest.param(name, *more, marks=[pytest.mark.gpu] if needs_gpu else [])


def run_pytest(*arguments, folder="."):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=folder)
