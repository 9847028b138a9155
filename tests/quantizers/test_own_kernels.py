"""The in-house kernels. The pair suite and the nightly run cover them too."""

from pathlib import Path

import pytest
import torch
from support import ROOT, backend, linux_only, results_of, same_bits, same_scales, task

from samebits.backends import reference, registry
from samebits.backends.inhouse.cuda_backend import amax_kernel, quantize_kernel
from samebits.backends.machine import nvrtc
from samebits.harness.judge import stale_padding
from samebits.harness.run.plan import named_recipes

ALL = list(filter(registry.load("inhouse_cuda").offers, named_recipes(["all"])))
LANGUAGES = ["triton", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("language", LANGUAGES)
@pytest.mark.parametrize("family", dict.fromkeys(recipe.family for recipe in ALL))
def test_every_recipe_gives_the_default_dialects_bits(language, family):
    kernels = backend(f"inhouse_{language}")
    ragged, whole = ("128x200", "256x256") if family == "fp8-experts" else ("3x47x203", "5x384")
    for recipe in (recipe for recipe in ALL if recipe.family == family):
        for case in (f"ties/{ragged}/fp32/1", f"tiny/{whole}/bf16/1", f"inf/{ragged}/fp16/1"):
            given = task(recipe, case, kernels.device)
            ours, expected = kernels.quantize(given), reference.quantize(given, {})
            assert same_bits(ours.codes, expected.codes), (str(recipe), case)
            assert same_scales(ours.scales, expected.scales), (str(recipe), case)


@pytest.mark.parametrize("language", LANGUAGES)
@pytest.mark.parametrize("recipe", ["int8", "fp8:block=row"])
@pytest.mark.parametrize("case", ["ends/4x40003/bf16/0", "ends/4x65552/fp32/0", "rows/600x1040/fp16/0"])
def test_rows_of_any_width(language, recipe, case):
    kernels = backend(f"inhouse_{language}")
    given = task(recipe, case, kernels.device)
    ours, expected = kernels.quantize(given), reference.quantize(given, {})
    assert same_bits(ours.codes, expected.codes) and same_bits(ours.scales, expected.scales)


@pytest.mark.parametrize("language", LANGUAGES)
def test_columns_and_swizzled_scales_are_padded_with_zeros(language):
    kernels = backend(f"inhouse_{language}")
    given = task("mxfp8:rule=rceil", "loud/130x1568/fp16/0/layout=128x4/align=128", kernels.device)
    output = kernels.quantize(given)
    assert output.native["codes"].shape == (130, 1664) and output.native["scales"].numel() == 256 * 52
    assert not output.padding["codes"].any() and not stale_padding(given.recipe, output)
    assert same_bits(output.scales, reference.quantize(given, {}).scales)


@pytest.mark.parametrize("language", LANGUAGES)
def test_each_expert_gets_its_own_transposed_tensors(language):
    kernels = backend(f"inhouse_{language}")
    given = task("fp8-experts", "normal/384x127/e4m3/0/tokens=0+1+0+2", kernels.device)
    native, expected = kernels.bare_call(given), reference.quantize(given, {})
    assert [tuple(codes.shape) for codes in native["codes"]] == [(127, 0), (127, 128), (127, 0), (127, 256)]
    assert same_bits(native["codes"][3], expected.codes[128:].T) and same_bits(native["scales"][3], expected.scales[1:])


@pytest.mark.parametrize("recipe", ["codebook:map=dynamic,block=256", "codebook:map=nf4,nested=true"])
def test_triton_decodes_codebooks_as_the_reference_does(recipe):
    kernels = backend("inhouse_triton")
    given = task(recipe, "spread/37x201/fp32/0", kernels.device)
    output = reference.quantize(given, {})
    assert same_bits(kernels.dequantize(given, output), reference.dequantize(given, output))


def every_cuda_kernel():
    dtypes = list(nvrtc.DTYPE_MACROS)[:3]
    chosen = {
        (recipe.scheme, recipe.element.bits, recipe.block, recipe.four_over_six, recipe.given): recipe for recipe in ALL
    }
    recipes = [*chosen.values(), *named_recipes(["codebook:map=fp4,block=64,nested=false"])]
    yield from (
        quantize_kernel(recipe, dtypes[n % 3], swizzled=n % 2 == 0, flat=n % 4 == 1) for n, recipe in enumerate(recipes)
    )
    yield quantize_kernel(named_recipes(["fp8-experts"])[0], torch.float8_e4m3fn)
    yield amax_kernel(torch.float16)
    yield nvrtc.kernel(ROOT / "backends/native/unpack_nibbles.cu")
    yield nvrtc.kernel(ROOT / "cases/draw_normal.cu", DTYPE="BF16")
    yield nvrtc.kernel(ROOT / "harness/mismatch/count_differences.cu", ELEMENT_BYTES=1)
    yield nvrtc.kernel(ROOT / "harness/judge/screen_codes.cu", INPUT="FP16")
    yield nvrtc.kernel(ROOT / "harness/judge/screen_nvfp4.cu", INPUT="FP32", RULE="MSE", RUNS=16)


@linux_only
@pytest.mark.parametrize("architecture", ["sm_90", "sm_100a"])
@pytest.mark.slow
def test_cuda_sources_compile_without_a_gpu_and_are_cached(architecture, monkeypatch):
    monkeypatch.setenv("SAMEBITS_CACHE", "cache")
    kernels = list(dict.fromkeys(every_cuda_kernel()))
    built = [nvrtc.compile_source(kernel.source, kernel.macros, architecture) for kernel in kernels]
    assert all(code.startswith(b"\x7fELF") for code in built)
    assert {file.read_bytes() for file in Path("cache").iterdir()} == set(built)
    sources = {file.name for folder in ("backends", "cases", "harness") for file in (ROOT / folder).rglob("*.cu")}
    assert {kernel.source.name for kernel in kernels} == sources


def test_bench_checks_bits_before_it_times():
    backend("fouroversix_torch")
    finished, document = results_of("bench", "--size", 256, "--recipe", "mxfp4:rule=rceil")
    rows = {row["backend"]: row for row in document["timings"]}
    assert finished.code == 0 and rows["inhouse_triton"]["bits"] == "identical"
    assert rows.keys() >= {"copy", "fouroversix_torch"} and all(row["microseconds"] > 0 for row in rows.values())
