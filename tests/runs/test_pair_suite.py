"""The pytest suite, run as a user would run it."""

import pytest
from support import KERNELS, ROOT, run_pytest

from samebits.harness.pair_suite import gpu_of_this_worker


@pytest.mark.slow
def test_k_selects_just_one_pair():
    listing = run_pytest("--collect-only", "-k", "inhouse_triton and reference", folder=ROOT).stdout
    selected = [line for line in listing.splitlines() if "::" in line]
    assert len(selected) > 100 and all(
        "test_backend_pairs[" in line and "-reference-inhouse_triton-" in line for line in selected
    )


@pytest.mark.slow
def test_a_skip_states_its_reason_and_only_skips_do_not_pass():
    arguments = ("--pyargs", "samebits.harness", "-rs", "-k", "paddle and reference and ties")
    skipped = run_pytest(*arguments)
    assert (
        skipped.returncode == 2
        and "paddlepaddle-gpu is not installed" in skipped.stdout
        and "nothing was compared" in skipped.stdout
    )
    required = run_pytest(*arguments, "--require-backends", "paddle")
    assert required.returncode == 1 and "Required backend paddle cannot run" in required.stdout


@pytest.mark.slow
def test_a_mismatch_fails_with_its_report():
    options = ("--samebits-backend", f"{KERNELS}:inverted", "--samebits-recipe", "fp8")
    finished = run_pytest(
        "--pyargs",
        "samebits.harness",
        "-k",
        "inverted and reference and spread",
        *(f"{a}={b}" for a, b in (options[:2], options[2:])),
    )
    assert finished.returncode == 1 and "the scales are inverted" in finished.stdout and "1 failed" in finished.stdout


def test_xdist_workers_take_the_visible_gpus_in_turn(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    given = []
    for worker in ("gw0", "gw1", "gw2", ""):
        monkeypatch.setenv("PYTEST_XDIST_WORKER", worker)
        given.append(gpu_of_this_worker().get("CUDA_VISIBLE_DEVICES"))
    assert given == ["4", "6", "4", None]


@pytest.mark.slow
def test_a_required_backend_that_declines_everything_fails_the_session():
    idle = f"{KERNELS}:declines"
    options = (f"--samebits-backend={idle}", "--samebits-recipe=fp8", f"--samebits-require-backends={idle}")
    finished = run_pytest("--pyargs", "samebits.harness", "-k", "normal and bf16 and not inhouse", *options)
    assert finished.returncode == 1 and "declines was not tested" in finished.stdout
