import re
import runpy

import pytest
import torch
from support import ROOT, backend, causes_in, results_of

from samebits.harness.run import known_files


def test_the_generated_pages_are_up_to_date():
    for name, page in runpy.run_path(str(ROOT / "docs/generate.py"))["PAGES"].items():
        assert (ROOT / "docs" / name).read_text() == page(), "run make docs"


@pytest.mark.parametrize(("function", "causes"), [("quantize", set()), ("no_epsilon", {"zero-block"})])
def test_the_worked_example(function, causes, monkeypatch):
    backend("inhouse_triton")
    monkeypatch.setenv("TRITON_INTERPRET", str(int(not torch.cuda.is_available())))
    kernel, cases = f"{ROOT}/docs/examples/my_kernel.py:{function}", "signed-zeros/8x256/bf16/0,ties/8x256/fp32/0"
    finished, document = results_of("check", kernel, "--recipe", "fp8", "--cases", cases)
    assert (finished.code, causes_in(document)) == (bool(causes), causes)


def test_the_known_difference_in_the_manual_loads(tmp_path):
    (tmp_path / "example.toml").write_text(
        re.search(r"```toml\n(.*?)```", (ROOT / "docs/nightly.md").read_text(), re.S)[1]
    )
    assert [entry.cause for entry in known_files.read(tmp_path / "example.toml")] == ["zero-tensor"]
