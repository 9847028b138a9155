"""Each adapter's conversion, on outputs that the real library gave on a GPU. data/capture.py remakes them."""

import json
from collections import defaultdict

import pytest
from safetensors import safe_open
from support import DATA, task

from samebits.backends import registry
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
