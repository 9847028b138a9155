"""The recipes of docs/architecture.md, carried out on a copy of the source."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from producers import json_of, tensors_of
from safetensors.torch import load_file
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

THREE_BITS = """
import torch
from torch.nn.functional import pad


def rounded(x):
    blocks = x.float().reshape(len(x), -1, 128)
    scales = blocks.abs().amax(dim=2) / 3
    return (blocks / scales[..., None]).round().to(torch.int8).flatten(1), scales


def in_triples(codes):
    numbers = ((codes.long() & 7).unflatten(1, (-1, 8)) << torch.arange(21, -1, -3)).sum(dim=2, keepdim=True)
    return (numbers >> torch.tensor([16, 8, 0])).to(torch.uint8).flatten(1)


def in_tiles(scales):
    padded = pad(scales, (0, scales.shape[1] % 2, 0, -len(scales) % 16))
    return padded.view(len(padded) // 16, 16, -1, 2).permute(0, 2, 3, 1).flatten()


def quantize(x):
    codes, scales = rounded(x)
    return in_triples(codes), in_tiles(scales)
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_new_scale_layout_and_a_three_bit_packing_are_each_one_row(copy, shelf):
    """No recipe has 3-bit codes, so one is added first."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    int3 = '"int3": Family(_INTEGER, _INTEGER_OPTIONS, {"element": "int3"}),'
    edit(copy / "backends/spec/families.py", "RECIPE_FAMILIES = {", "RECIPE_FAMILIES = {" + int3)
    tables = copy / "backends/native/layouts.py"
    edit(tables, "SCALE_LAYOUTS = {", 'SCALE_LAYOUTS = {"16x2": ScaleLayout("r0 c0 c1 r1", rows=(16,), columns=(2,)),')
    edit(tables, "PACKINGS = {", 'PACKINGS = {"triples": Packing(widths=(3,), high_first=True),')

    Path("kernel.py").write_text(THREE_BITS)
    kernel = runpy.run_path("kernel.py")
    original = shelf.copy_of("llama", "original")
    with tensors_of(original) as tensors:  # Scales must differ for their places to matter.
        tensors["model.layers.1.mlp.up_proj.weight"] *= 1 + torch.arange(384)[:, None] % 5
    sound, faulty = (shelf.copy_of("llama compressed_tensors W4A16", place) for place in ("sound", "faulty"))
    for folder in (sound, faulty):
        with json_of(folder / "config.json") as config:
            (group,) = config["quantization_config"]["config_groups"].values()
            group["weights"]["num_bits"] = 3
        weights = load_file(original / "model.safetensors")
        with tensors_of(folder) as tensors:
            for module in [name.removesuffix("_packed") for name in tensors if name.endswith("_packed")]:
                codes, scales = kernel["rounded"](weights[module])
                tensors[f"{module}_packed"], tensors[f"{module}_scale"] = pack_to_int32(codes, 3), scales
                if folder is faulty and "0.mlp.up_proj" in module:
                    tensors[f"{module}_packed"] = kernel["in_triples"](codes + 4).view(torch.int32)
                if folder is faulty and "1.mlp.up_proj" in module:
                    tensors[f"{module}_scale"] = kernel["in_tiles"](scales).view(scales.shape)

    common = ["--recipe", "int3:block=1x128", "--in-process", "--cases", "normal/32x256/fp32/0,rows/37x384/bf16/0"]
    answer, printed = in_the_copy(
        [],
        ["check", "kernel.py:quantize,packed=triples,scales=16x2", *common],
        ["check", "kernel.py:quantize", *common],
        ["audit", sound, "--original", original],
        ["audit", faulty, "--original", original],
        COLUMNS="300",
    )
    assert answer["codes"] == [0, 1, 0, 1], printed
    assert "it is valid if you declare scales=16x2,packed=triples" in printed
    assert "codes are in the order of packed=triples" in printed and "scales are swizzled in 16x2 tiles" in printed


@pytest.mark.slow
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
