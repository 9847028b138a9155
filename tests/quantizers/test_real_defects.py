"""The libraries' present defects are found by the ordinary `check`, shrunk, replayed and scripted."""

import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file
from support import backend, causes_in, marked, results_of, samebits

from samebits.backends import Recipe

DEFECTS = [
    ("fouroversix_torch", "nvfp4:rule=static6,block=1x16", "no-saturation"),
    ("fouroversix_torch", "mxfp4:rule=rceil", "zero-block"),
    ("fouroversix_triton", "mxfp4:rule=rceil", "scale-byte-as-value"),
    ("torchao", "nvfp4", "zero-tensor"),
    ("bitsandbytes_cpu", "codebook:map=dynamic,block=256,nested=false", "grid-search"),
    ("bitsandbytes", "codebook:map=dynamic,block=256,nested=false", "stream"),
    ("vllm", "int8:block=1x128", "truncation"),
    ("gguf", "mxfp4:rule=floor", "exponent-wrap"),
    ("mlx", "mxfp4:rule=rceil", "exponent-wrap"),
    ("modelopt", "nvfp4:rule=static6,block=1x16", "zero-tensor"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "recipe", "cause"), [marked(*defect) for defect in DEFECTS])
def test_a_defect_is_found_shrunk_and_shown_by_a_standalone_script(name, recipe, cause):
    backend(name)
    finished, document = results_of("check", name, "--recipe", recipe, "--in-process")
    (result,) = (r for r in document["results"] if r["reproducer"] and r["causes"][0]["id"] == cause)
    assert (finished.code, document["verdict"]) == (1, "wrong") and "Known difference" in finished.out
    assert load_file(result["reproducer"])["x"].numel() <= 2 * Recipe.parse(recipe).block[1]

    replayed, again = results_of("replay", result["reproducer"], "--in-process")
    assert replayed.code == 1 and causes_in(again) == {cause}
    assert samebits("replay", result["reproducer"], "--backend", "reference", "--in-process").code == 0

    script = subprocess.run([sys.executable, result["script"]], capture_output=True, text=True)
    assert script.stderr.splitlines()[-1].startswith("AssertionError: "), script.stderr
    assert "import samebits" not in Path(result["script"]).read_text()


def test_the_classic_suite_prints_a_first_mismatching_block():
    backend("fouroversix_torch"), backend("torchao")
    arguments = (
        "fouroversix_torch",
        "torchao",
        "--recipe",
        "nvfp4:rule=static6",
        "--suite",
        "classic",
        "--device",
        "cpu",
    )
    finished, document = results_of("compare", *arguments, "--in-process")
    assert (finished.code, document["verdict"]) == (1, "dialect")
    assert causes_in(document) - {"scale-order"} == {"element-order"}  # The draws depend on torch's version.
    assert "amax    not exposed by torchao" in finished.out and "\n>  " in finished.out
    assert all(len(result["excerpt"]["inputs"]) == 16 for result in document["results"] if result["causes"])
    assert samebits("compare", *arguments, "--in-process", "--require", "valid").code == 0


def test_a_harmless_first_block_does_not_hide_a_corrupt_later_one():
    backend("fouroversix_torch")
    arguments = ("--recipe", "nvfp4:rule=static6,block=1x16", "--cases", "tiny/128x256/bf16/0", "--in-process")
    _, document = results_of("compare", "reference", "fouroversix_torch", *arguments)
    (result,) = document["results"]
    worst, harmless = (next(c for c in result["causes"] if c["id"] == id) for id in ("no-saturation", "negative-zero"))
    assert harmless["first_block"] < worst["first_block"] == result["excerpt"]["block"]
    assert result["causes"][0] == worst and worst["backend"] == "fouroversix_torch"
