"""The recipes of docs/architecture.md, carried out on a copy of the source."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import DATA, ROOT

FP8_BLOCKS = '"block": Option(("1x128", "128x128", "128x1", "tensor"), '

ADAPTER = """
import torch

from ..base import needs
from ..machine.library import Library
from ..native.form import NativeForm
from .base import Adapter, Call


def quantize(x):
    blocks = x.float().reshape(len(x), -1, 128)
    scales = blocks.abs().amax(dim=2) / 448
    return {"codes": (blocks / scales[..., None]).to(torch.float8_e4m3fn), "scales": scales}


class Plain(Adapter):
    name = "plain"
    device = "cpu"
    library = Library("torch", "torch", "2", "pip install torch")
    offered = ("fp8",)
    dialects = {"fp8": {"scale-order": "b/Q", "element-order": "x/s", "zero-scale": "unguarded"}}
    variables = ("PLAIN_",)

    def limits(self, task):
        return needs(task, columns=128)

    def call(self, task):
        return Call(quantize, {}, NativeForm())
"""

KNOWN = """
[[difference]]
backend = "plain"
cause = "zero-block"
reason = "It divides 0 by 0."
witness = { recipe = "fp8", case = "zeros/4x128/bf16/0" }
"""

SCRIPT = """
import json, sys
from samebits.backends import Recipe, registry
from samebits.harness.cli import run
from samebits.harness.run.plan import named_recipes

recipes, commands = json.loads(sys.argv[1])
backends = list(map(registry.load, registry.BUILT_IN))
answer = {
    "claims": {text: [b.name for b in backends if b.offers(Recipe.parse(text))] for text in recipes},
    "texts": list(map(str, named_recipes(["all"]))),
    "codes": [run(command) for command in commands],
}
print(json.dumps(answer))
"""


@pytest.fixture
def copy():
    for name in ("backends", "cases", "harness", "reports"):
        shutil.copytree(ROOT / name, f"samebits/{name}")
    shutil.copy(ROOT / "harness/toplevel/__init__.py", "samebits")
    return Path("samebits")


def edit(file, old, new):
    assert file.read_text().count(old) == 1
    file.write_text(file.read_text().replace(old, new))


def in_the_copy(recipes, *commands, **variables):
    arguments = json.dumps([recipes, [list(map(str, command)) for command in commands]])
    finished = subprocess.run(
        [sys.executable, "-c", SCRIPT, arguments], capture_output=True, text=True, env=os.environ | variables
    )
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout.splitlines()[-1]), finished.stdout


def test_a_new_block_and_a_new_option_are_an_edit_to_one_file_that_no_library_claims(copy):
    before, _ = in_the_copy([])
    new = f'"pace": Option(("even", "hurried"), quiet=True),\n{FP8_BLOCKS}on_request=("2x64",), '
    edit(copy / "backends/spec/families.py", FP8_BLOCKS, new)
    stored = DATA / "format-1"
    after, printed = in_the_copy(
        ["fp8:block=2x64", "fp8:pace=hurried"],
        [
            "check",
            "reference",
            "--recipe",
            "fp8:block=2x64,pow2=false,element=e4m3",
            "--suite",
            "quick",
            "--in-process",
        ],
        ["compare", stored / "hopper", "reference", "--require", "valid", "--device", "cpu", "--in-process"],
        ["replay", stored / "reproducer.safetensors", "--backend", "reference", "--in-process"],
        ["merge", stored / "results.json"],
    )
    assert after["claims"] == {"fp8:block=2x64": ["reference"], "fp8:pace=hurried": []}
    assert after["texts"] == before["texts"]
    assert after["codes"] == [0, 0, 0, 1] and "fouroversix_torch is wrong" in printed


def test_a_new_adapter_is_its_file_its_known_differences_and_one_line(copy):
    (copy / "backends/adapters/plain.py").write_text(ADAPTER)
    (copy / "harness/run/shipped/plain.toml").write_text(KNOWN)
    edit(copy / "backends/registry.py", "BUILT_IN = {\n", 'BUILT_IN = {\n    "plain": "adapters.plain:Plain",\n')
    common = ["--recipe", "fp8", "--in-process", "--cases"]
    answer, printed = in_the_copy(
        ["fp8", "fp8:pow2=true"],
        ["--backend", "reference,plain", "--require", "valid", "--json", "results.json", *common, "ties,zeros"],
        ["compare", "plain", "reference,dialect=plain", *common, "normal"],
        PLAIN_MODE="fast",
    )
    assert "plain" in answer["claims"]["fp8"] and "plain" not in answer["claims"]["fp8:pow2=true"]
    assert answer["codes"] == [0, 0] and "It divides 0 by 0." in Path("results.json").read_text(), printed
    assert json.loads(Path("results.json").read_text())["environment"]["PLAIN_MODE"] == "fast"
