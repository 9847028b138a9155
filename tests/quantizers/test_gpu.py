"""What only a GPU can show. The fused paths are held against the readable ones."""

import pytest
import torch
from support import DEPLOYED_RECIPES, KERNELS, backend, causes_in, results_of, same_bits, same_scales, task

from samebits.backends import reference
from samebits.backends.machine import nvrtc
from samebits.backends.native.bits import unpack
from samebits.cases.suites import COMMON_RECIPES, family_names
from samebits.harness.mismatch.stages import count_differences
from samebits.harness.run.plan import named_recipes

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("case", ["normal/1001x333/bf16/0", "loud/77/fp16/1", "quiet/4099x257/fp32/2"])
def test_fused_generation(case):
    fused = task("fp8", case, "cuda").x
    assert nvrtc.accelerates(fused) and same_bits(fused, task("fp8", case).x)


@pytest.mark.parametrize("length", [1, 4099, 2**20 + 3])
def test_fused_unpacking_and_counting(length):
    a, b = torch.randint(254, 256, (2, 4 * length), dtype=torch.uint8)
    for high_first in (False, True):
        packed = torch.randint(256, (length,), dtype=torch.uint8)
        assert same_bits(unpack(packed.cuda(), 4, high_first), unpack(packed, 4, high_first))
    pairs = [(a[:length], b[:length]), (a.view(torch.float32), b.view(torch.float32))]
    assert count_differences([(left.cuda(), right.cuda()) for left, right in pairs]) == count_differences(pairs)


@pytest.mark.parametrize("recipe", named_recipes([*COMMON_RECIPES, *DEPLOYED_RECIPES]), ids=lambda recipe: recipe.slug)
def test_plain_torch_arithmetic_here_is_the_same_on_both_devices(recipe):
    for family in family_names(recipe):
        given = task(recipe, f"{family}/128x256/fp32/0")
        on_cpu, on_gpu = (reference.quantize(given.to(device), {}) for device in ("cpu", "cuda"))
        assert same_bits(on_cpu.codes, on_gpu.codes) and same_scales(on_cpu.scales, on_gpu.scales)


@pytest.mark.parametrize(("rule", "first_seed"), [("static6", None), ("mse", "classic/1024x1024/bf16/0")])
def test_fouroversix_against_itself_on_the_classic_suite(rule, first_seed):
    backend("fouroversix_triton")
    pair = ("fouroversix_torch", "fouroversix_triton")
    finished, document = results_of(
        "compare", *pair, "--recipe", f"nvfp4:rule={rule}", "--suite", "classic", "--in-process"
    )
    assert next((result["case"] for result in document["results"] if result["causes"]), None) == first_seed
    assert finished.code == bool(first_seed) and "unexplained" not in causes_in(document)


def test_transformer_engine_against_flashinfer_is_a_dialect_of_operation_order():
    backend("transformer_engine"), backend("flashinfer")
    recipe = "fp8:block=1x128,pow2=false,element=e4m3"
    finished, document = results_of("compare", "transformer_engine", "flashinfer", "--recipe", recipe, "--in-process")
    assert document["verdict"] == "dialect" and "unexplained" not in causes_in(document)
    assert "as 1 / (448 / amax); flashinfer computes the scale as amax / 448" in finished.out


def test_torchs_mean_on_two_devices_is_a_difference_of_the_mean():
    backend("bitsandbytes")
    arguments = ("--recipe", "codebook:map=nf4,block=64,nested=true", "--cases", "ties,normal,spread,powers")
    _, document = results_of("compare", "bitsandbytes", "bitsandbytes_cpu", *arguments, "--in-process")
    texts = [cause["text"] for result in document["results"] for cause in result["causes"] if cause["id"] == "mean"]
    assert "unexplained" not in causes_in(document)
    assert any("adds in another order on a GPU than on a CPU" in text for text in texts)


def test_an_illegal_access_leaves_the_other_results_intact():
    backends = f"reference,inhouse_cuda,{KERNELS}:illegal_access"
    finished, document = results_of(
        "--backend", backends, "--recipe", "fp8", "--cases", "ties,zeros,tiny", "--require", "valid"
    )
    errors = [result for result in document["results"] if result["verdict"] == "error"]
    assert finished.code == 1 and {result["case"].split("/")[0] for result in errors} == {"zeros"}
    assert "illegal memory access" in errors[0]["causes"][0]["text"] and "last words" in errors[0]["reason"]
    others = [
        result["verdict"] for result in document["results"] if result["backends"] == ["reference", "inhouse_cuda"]
    ]
    assert others == ["identical"] * 3
