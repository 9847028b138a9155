"""The assertions and the plugin, in a user's own pytest project."""

import os
from pathlib import Path

import pytest
from support import ROOT, run_pytest

TESTS = """
import pytest
from samebits.harness import assert_conforms, assert_same_bits, case_ids
from user_kernels import correct, declines, inverted

ONE = "normal/4x128/bf16/0"

def test_absent():
    assert_conforms("paddle", "fp8-experts")

def test_known():
    assert_conforms("torchao", "nvfp4", cases=[ONE, "zeros/4x128/bf16/0"])

def test_allowed():
    pair = ("reference", "reference,rounding=ties-away")
    assert_same_bits(*pair, "mxfp4:rule=floor", cases="ties/128x256/fp32/0", allow="tie-rule")

def test_wrong():
    assert_conforms(inverted, "fp8", cases=ONE)

@pytest.mark.parametrize("case", case_ids("fp8", suite="quick"))
def test_each(case):
    assert_conforms(correct, "fp8", cases=case)

@pytest.mark.parametrize("case", case_ids("fp8", suite="quick"))
def test_idle(case):
    assert_conforms(declines, "fp8", cases=case)
"""


def project(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
    Path("test_mine.py").write_text(TESTS)


@pytest.mark.slow
def test_assertions_skip_expect_allow_and_fail_as_pytest_users_expect(monkeypatch):
    project(monkeypatch)
    Path("conftest.py").write_text("def pytest_addoption(parser):\n    parser.addoption('--require-backends')\n")
    out = run_pytest("-vv", "-k", "not idle", "--require-backends", "their-own").stdout
    for outcome in ("test_absent SKIPPED", "test_known XFAIL", "test_allowed PASSED", "test_wrong FAILED"):
        assert outcome in out
    assert "test_each[normal/128x384/bf16/0] PASSED" in out and " 1 failed" in out
    (reproducer,) = Path("samebits-out").glob("*.safetensors")
    assert f"Rerun: samebits replay {reproducer}" in out


@pytest.mark.slow
def test_a_session_in_which_every_case_is_declined_does_not_pass(monkeypatch):
    project(monkeypatch)
    finished = run_pytest("-k", "each or idle")
    assert finished.returncode == 1 and "declines was not tested on ordinary data" in finished.stdout
