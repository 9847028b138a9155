"""Adapters whose libraries need a GPU. Their conversions are tested on outputs that the real libraries gave there."""

import inspect
import json
from collections import defaultdict

import pytest
from safetensors import safe_open
from support import DATA, task

from samebits.backends import hardware, reference, registry
from samebits.backends.adapters import paddle
from samebits.harness.diagnosis.observation import Observation
from samebits.harness.judge import amax_is_valid, judge_blocks, stale_padding
from samebits.harness.judge.nested import levels, offset_is_valid

with safe_open(DATA / "native-outputs.safetensors", "pt") as file:
    CAPTURES = json.loads(file.metadata()["about"])["captures"]
    TENSORS = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def native(number):
    fields = defaultdict(list)
    for name, tensor in sorted(TENSORS.items()):
        capture, field, *expert = name.split("/")
        if int(capture) == number:
            fields[field] = [*fields[field], tensor] if expert else tensor
    return dict(fields)


@pytest.mark.parametrize("number", range(len(CAPTURES)), ids=[f"{name}-{n}" for n, (name, *_) in enumerate(CAPTURES)])
def test_a_captured_output_converts_to_a_valid_canonical_one(number):
    name, recipe, case = CAPTURES[number]
    adapter, given = registry.load(name), task(recipe, case)
    output = adapter.form(given).read(native(number), given)
    assert amax_is_valid(given, output) and offset_is_valid(given, output) and not stale_padding(given.recipe, output)
    for level in levels(given, output):
        seen = Observation.of(*level)
        assert not judge_blocks(seen.evidence).any()
        # bitsandbytes' approximate reciprocal cannot be computed without a GPU.
        assert name == "bitsandbytes" or seen.follows(adapter.dialect(given.recipe, "cuda")).all()


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("transformer_engine", "mxfp8:rule=rceil"),
        ("transformer_engine", "nvfp4"),
        ("flashinfer", "nvfp4"),
        ("flashinfer", "mxfp4:rule=rceil"),
    ],
)
def test_blackwell_kernels_are_gated_on_compute_capability(name, recipe, monkeypatch):
    given = task(recipe, "normal/128x128/bf16/0")
    monkeypatch.setattr(hardware, "describe", lambda: "another GPU")
    monkeypatch.setattr(hardware, "capability", lambda: (9, 0))
    assert "needs a Blackwell GPU" in registry.load(name).declines(given)
    monkeypatch.setattr(hardware, "capability", lambda: (10, 0))
    assert registry.load(name).declines(given) is None


@pytest.mark.parametrize("case", ["normal/0x128/bf16/0/tokens=0+0", "normal/384x0/e4m3/0/tokens=1+2"])
def test_paddles_cpu_wheel_takes_the_adapters_call(case):
    """Its wrapper answers empty input itself. That checks the signature and the tensors' way in, not the kernel."""
    functional = pytest.importorskip("paddle.incubate.nn.functional")
    assert list(inspect.signature(functional.fused_transpose_split_quant).parameters) == [
        "x",
        "input_scales",
        "tokens_per_expert",
        "pow_2_scales",
    ]
    given = task("fp8-experts", case)
    output, expected = paddle.Paddle().quantize(given), reference.quantize(given, {})
    assert (output.codes.shape, output.scales.shape) == (expected.codes.shape, expected.scales.shape)
