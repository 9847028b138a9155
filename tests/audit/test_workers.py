"""An audit gives the same results on one core, on several, and on a GPU."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from samebits.backends.errors import UsageError
from samebits.harness.audit import workers
from samebits.harness.audit.run import AuditRequest, audit
from samebits.harness.bench.checkpoints import write_model


def with_a_few_bytes_changed(codes):
    codes[::97, ::61] ^= 0x5A
    return codes


DAMAGES = {
    "sound": lambda codes: codes,
    "damaged": with_a_few_bytes_changed,
    "swapped": lambda codes: codes << 4 | codes >> 4,
}


@pytest.fixture
def two_workers(monkeypatch):
    if sys.platform == "linux" and len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    monkeypatch.setattr(workers, "_LEAST_SHARE", 1)
    yield
    torch.set_num_threads(threads)


def test_several_cores_give_the_results_of_one(shelf, request):
    folder = shelf.copy_of("llama compressed_tensors W4A16")
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(-100_000, os.SEEK_END)
        file.write(bytes(range(256)))
    alone = audit(AuditRequest(folder, shelf["llama"]))
    request.getfixturevalue("two_workers")
    assert alone.exit_code == 1 and audit(AuditRequest(folder, shelf["llama"])).results == alone.results
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize("has_started_cuda", [False, True])
def test_a_workers_error_is_the_audits(two_workers, monkeypatch, has_started_cuda):
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: has_started_cuda)

    def work(job):
        if job == 3:
            raise UsageError("truncated while it was being read")

    with pytest.raises(UsageError, match="truncated"):
        list(workers.in_parallel(work, [1] * 8, False))


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the workers are threads")
def test_a_worker_that_is_killed_is_no_pass(two_workers):
    parent = os.getpid()
    with pytest.raises(UsageError, match="a worker was killed"):
        list(
            workers.in_parallel(
                lambda _: os.getpid() != parent and os.kill(os.getpid(), signal.SIGKILL), [1] * 8, False
            )
        )


@pytest.mark.gpu
@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("format", ["FP8", "NVFP4", "GPTQ"])
def test_a_gpu_gives_the_verdicts_of_the_cpu(two_workers, format, damage):
    folder = write_model(Path("ours"), format, 1024, 1, DAMAGES[damage])
    original = write_model(Path("theirs"), "original", 1024, 1)
    on_the_gpu = audit(AuditRequest(folder, original, device="cuda"))
    torch.set_num_threads(1)
    on_the_cpu = audit(AuditRequest(folder, original, device="cpu"))
    is_within_its_method = damage == "sound" or (format, damage) == ("GPTQ", "damaged")  # One byte in 6,000.
    assert on_the_gpu.exit_code == on_the_cpu.exit_code == int(not is_within_its_method)
    for ours, theirs in zip(on_the_gpu.results, on_the_cpu.results, strict=True):
        assert [(cause.id, cause.blocks) for cause in ours.causes] == [(one.id, one.blocks) for one in theirs.causes]
        assert (ours.module.step, ours.module.error) == (theirs.module.step, pytest.approx(theirs.module.error, 1e-4))


@pytest.mark.gpu
def test_an_audit_goes_on_without_a_gpu_that_has_filled_up():
    folder, original = write_model(Path("ours"), "FP8", 1024, 1), write_model(Path("theirs"), "original", 1024, 1)
    code = f"""
import torch
from samebits.harness.audit.run import AuditRequest, Path, audit
torch.cuda.set_per_process_memory_fraction(1e-6)
run = audit(AuditRequest(Path({str(folder)!r}), Path({str(original)!r}), device="cuda"))
assert run.exit_code == 0 and torch.cuda.memory_stats()["num_ooms"]
"""
    finished = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr[-2000:]
