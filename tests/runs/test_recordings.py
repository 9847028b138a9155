import json
import shutil
from pathlib import Path

import pytest
from support import DATA, assert_usage_error, causes_in, results_of, samebits

RECORD = (
    "record",
    "reference,dialect=torchao",
    "--recipe",
    "nvfp4:rule=static6,block=1x16",
    "--cases",
    "tiny,nan",
    "--in-process",
    "-o",
)


def test_a_recording_is_a_backend_wherever_a_name_is():
    assert samebits(*RECORD, "last-night").code == 0
    assert samebits("compare", "last-night", "reference,dialect=torchao", "--in-process").code == 0
    assert samebits("check", "last-night", "--in-process").code == 0
    finished, document = results_of("compare", "last-night", "reference", "--cases", "tiny", "--in-process")
    assert finished.code == 1 and "scale-floor" in causes_in(document)


@pytest.mark.parametrize(
    "recipe", ["codebook:map=nf4,block=64,nested=true", "fp8-experts:pow2=true", "fp8:block=tensor,pow2=true"]
)
def test_every_kind_of_output_survives(recipe):
    assert samebits("record", "reference", "--recipe", recipe, "-o", "saved", "--in-process").code == 0
    finished, document = results_of("compare", "saved", "reference", "--in-process")
    assert finished.code == 0 and {result["verdict"] for result in document["results"]} == {"identical"}


def test_the_format_1_recording_from_a_gpu_is_compared_here():
    """This folder stays as it is for good. Its classic case was drawn by the GPU, so it carries its input."""
    finished, document = results_of(
        "compare", DATA / "format-1" / "hopper", "reference", "--device", "cpu", "--in-process"
    )
    assert (finished.code, document["verdict"], document["backends"][0]["hardware"]) == (1, "dialect", "sm_90")
    assert [result["case"] for result in document["results"]] == ["normal/8x256/bf16/0", "classic/8x256/bf16/0"]
    assert "first in row" in finished.out and "flashinfer@hopper computes the scale as amax / 448" in finished.out


def test_the_format_1_reproducer_and_results_still_open():
    """These files stay as they are for good."""
    reproducer = DATA / "format-1" / "reproducer.safetensors"
    _, document = results_of("replay", reproducer, "--backend", "reference,overflow=carry", "--in-process")
    assert causes_in(document) == {"no-saturation"}
    assert "no-saturation" in samebits("judge", reproducer, "--recipe", "nvfp4").out
    merged = samebits("merge", DATA / "format-1" / "results.json")
    assert merged.code == 1 and "fouroversix_torch is wrong" in merged.out


def _flip_a_bit(folder):
    data = bytearray((folder / "outputs-0.safetensors").read_bytes())
    data[-1] ^= 1
    (folder / "outputs-0.safetensors").write_bytes(data)


def _newer(folder):
    (folder / "manifest.json").write_text(
        json.dumps(json.loads((folder / "manifest.json").read_text()) | {"format": 2})
    )


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (_flip_a_bit, "checksum"),
        (_newer, "upgrade samebits"),
        (lambda folder: (folder / "outputs-0.safetensors").unlink(), "no such file"),
        (lambda folder: (folder / "manifest.json").write_text('{"format": 1, "ent'), "damaged"),
        (lambda folder: (folder / "manifest.json").unlink(), "not a recording"),
    ],
)
def test_a_damaged_or_newer_recording_is_refused(damage, words):
    samebits(*RECORD, "saved")
    damage(Path("saved"))
    assert_usage_error(samebits("compare", "saved", "reference", "--in-process"), words)


def test_writing_loses_nothing():
    samebits(*RECORD, "saved")
    before = shutil.copytree("saved", "copy")
    failed = samebits(
        "record", "reference", "--recipe", "fp8-experts", "--cases", "normal/3x3/bf16/0", "-o", "saved", "--in-process"
    )
    assert_usage_error(failed, "nothing was recorded")
    assert [file.read_bytes() for file in sorted(Path("saved").iterdir())] == [
        file.read_bytes() for file in sorted(Path(before).iterdir())
    ]
    assert samebits(*RECORD, "saved").code == 0 and sorted(path.name for path in Path().iterdir()) == ["copy", "saved"]
    Path("saved/notes.txt").write_text("mine")
    assert_usage_error(samebits(*RECORD, "saved"), "left as it is")


def test_variables_that_change_bits_are_recorded(monkeypatch):
    monkeypatch.setenv("NVTE_USE_FAST_MATH", "1")
    samebits(*RECORD, "saved")
    assert json.loads(Path("saved/manifest.json").read_text())["environment"]["NVTE_USE_FAST_MATH"] == "1"
