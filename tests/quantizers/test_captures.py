"""Each adapter's conversion, on outputs that the real library gave on a GPU. data/capture.py remakes them."""

import json
from collections import defaultdict

import pytest
import torch
from safetensors import safe_open
from support import DATA, task

from samebits.backends import registry
from samebits.backends.machine import hardware
from samebits.harness.diagnosis.dialect.observation import Observation
from samebits.harness.judge import judge
from samebits.harness.judge.nested import layers


def captures(name):
    """Each one's backend, recipe, case and native output."""
    with safe_open(DATA / f"{name}-outputs.safetensors", "pt") as file:
        about = json.loads(file.metadata()["about"])
        outputs = [defaultdict(list) for _ in about["captures"]]
        for key in sorted(file.keys()):
            number, field, *expert = key.split("/")
            fields = outputs[int(number)]
            fields[field] = [*fields[field], file.get_tensor(key)] if expert else file.get_tensor(key)
    for number, (capture, fields) in enumerate(zip(about["captures"], outputs, strict=True)):
        yield pytest.param(*capture, dict(fields), name == "emulated", id=f"{name}-{capture[0]}-{number}")


@pytest.mark.parametrize(("name", "recipe", "case", "native", "emulated"), [*captures("native"), *captures("emulated")])
def test_a_captured_output_converts_to_a_valid_canonical_one(name, recipe, case, native, emulated, monkeypatch):
    adapter, given = registry.load(name), task(recipe, case)
    output = adapter.form(given).read(native, given)
    judgement = judge(given, output)
    assert judgement.valid
    monkeypatch.setattr(hardware, "target", lambda: hardware.BLACKWELL if emulated else hardware.HOPPER)
    dialect = adapter.dialect(given.recipe, "cuda")
    for layer in layers(judgement.task if given.recipe.transform else given, output):
        if torch.cuda.is_available() or "rcp~" not in str(dialect):  # Only a GPU has the approximate reciprocal.
            assert Observation.of(layer.task, layer.output).follows(dialect).all()
