"""What only a GPU can show. The fused paths are held against the readable ones."""

import pytest
import torch
from support import KERNELS, backend, causes_in, results_of, same_bits, same_scales, task

from samebits.backends import reference
from samebits.backends.machine import nvrtc
from samebits.backends.native import packing
from samebits.backends.reference.dialects import knobs_for
from samebits.backends.spec.formats import raw_bits
from samebits.cases.suites import COMMON_RECIPES, family_names
from samebits.harness.judge.blocks import judge_unscreened
from samebits.harness.judge.evidence import Evidence
from samebits.harness.judge.screen import can_screen, cleared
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
    for first in ("low", "high"):
        packed = torch.randint(256, (length,), dtype=torch.uint8)
        assert same_bits(packing.unpack(packed.cuda(), first), packing.unpack(packed, first))
    pairs = [(a[:length], b[:length]), (a.view(torch.float32), b.view(torch.float32))]
    assert count_differences([(left.cuda(), right.cuda()) for left, right in pairs]) == count_differences(pairs)


DEPLOYED = (
    "nvfp4:rule=static6,block=1x16,scale=given,experts=masked",
    "nvfp4:rule=static6,block=1x16,scale=row",
    "fp8:block=column,pow2=false,element=e4m3fnuz,bound=224",
    "int8:scale=given",
    "int4:rule=minmax,block=1x32",
)
SCREENED = named_recipes([*COMMON_RECIPES, *DEPLOYED, "nvfp4:rule=static4,block=16x16", "nvfp4:rule=absmax,block=1x16"])


@pytest.mark.parametrize("recipe", [recipe for recipe in SCREENED if not recipe.nested], ids=lambda r: r.slug)
def test_the_screen_never_clears_a_block_that_the_judge_would_accuse(recipe):
    defects = [{name: value} for name, knob in knobs_for(recipe).items() for value in knob.defects]
    families, accused = family_names(recipe), 0
    for number, dialect in enumerate(defects):
        for family in ("ties", families[number % len(families)]):
            given = task(recipe, f"{family}/256x256/{('fp32', 'bf16', 'fp16')[number % 3]}/{number}", "cuda")
            evidence = Evidence.of(given, reference.quantize(given, dialect))
            assert can_screen(evidence)
            wrong = judge_unscreened(evidence) > 0
            assert not (cleared(evidence) & wrong).any(), (dialect, family)
            accused += int(wrong.sum())
    for number, family in enumerate(families):  # With single bits flipped.
        given = task(recipe, f"{family}/256x256/{('fp32', 'bf16', 'fp16')[number % 3]}/0", "cuda")
        output = reference.quantize(given, {})
        for field in (output.codes.view(torch.uint8), raw_bits(output.scales)):
            field.view(-1)[:: 1 + field.numel() // 60] ^= 1 << number % 8
        evidence = Evidence.of(given, output)
        assert not (cleared(evidence) & (judge_unscreened(evidence) > 0)).any(), family
    given = task(recipe, "normal/1024x1024/bf16/0", "cuda")
    assert accused and cleared(Evidence.of(given, reference.quantize(given, {}))).float().mean() > 0.99


@pytest.mark.parametrize("recipe", named_recipes([*COMMON_RECIPES, *DEPLOYED]), ids=lambda recipe: recipe.slug)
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
    assert "transformer_engine has 1/(Q/b), flashinfer has b/Q" in finished.out


def test_torchs_mean_on_two_devices_is_a_difference_of_the_mean():
    backend("bitsandbytes")
    arguments = ("--recipe", "codebook:map=nf4,block=64,nested=true", "--cases", "ties,normal,spread,powers")
    _, document = results_of("compare", "bitsandbytes", "bitsandbytes_cpu", *arguments, "--in-process")
    texts = [cause["text"] for result in document["results"] for cause in result["causes"] if cause["id"] == "mean"]
    assert "unexplained" not in causes_in(document)
    assert any("bitsandbytes has torch on cuda, bitsandbytes_cpu has torch on cpu" in text for text in texts)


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
