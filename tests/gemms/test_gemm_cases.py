"""GEMM cases keep their bits, keep their sums exact, and hold what their families promise."""

import hashlib
import json

import pytest
import torch
from support import DATA

from samebits.backends import Task, reference
from samebits.backends.gemm.arguments import arguments_for
from samebits.backends.gemm.kernel import GemmKernel, Needs
from samebits.backends.gemm.product import Product
from samebits.backends.spec.formats import raw_bits
from samebits.cases.gemm.case import GemmCase
from samebits.cases.gemm.families import GEMM_FAMILIES
from samebits.cases.gemm.operands import finite_codes
from samebits.cases.gemm.suites import gemm_cases
from samebits.harness.gemm.judge import expect
from samebits.harness.gemm.pace import GemmPace
from samebits.harness.judge.evidence import Evidence

PRODUCTS = (
    "fp8:block=1x128 @ fp8:block=128x128",
    "fp8:block=tensor,element=e5m2 @ fp8:block=row",
    "int8:rule=minmax @ int8",
    "mxfp4 @ mxfp8",
    "nvfp4 @ nvfp4",
    "bf16 @ int4:rule=minmax,block=1x128",
    "fp16 @ codebook:map=nf4",
    "fp8:block=row,experts=offsets @ fp8:block=row",
)
WITH_A_BIAS = Needs(bias="bf16")


def task_of(product, family, shape=(33, 40, 320), needs=WITH_A_BIAS, device="cpu"):
    product = Product.parse(product)
    return GemmCase(family, shape, 0, bias="bf16").fitted(product, needs).task(product, device)


def families_of(product):
    return [name for name, family in GEMM_FAMILIES.items() if family.applies_to(Product.parse(product))]


def digests(device):
    found = {}
    for product in PRODUCTS:
        for family in families_of(product):
            digest = hashlib.sha256()
            for needs in (WITH_A_BIAS, Needs(takes_x=True)):
                for part in task_of(product, family, needs=needs, device=device).parts:
                    for tensor in part.tensors():
                        digest.update(raw_bits(tensor).cpu().contiguous().numpy().tobytes())
            found[f"{product} {family}"] = digest.hexdigest()[:16]
    return found


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_id_gives_the_same_bits_for_good(device):
    assert digests(device) == json.loads((DATA / "gemm-digests.json").read_text())


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("suite", ["quick", pytest.param("thorough", marks=pytest.mark.slow)])
def test_every_case_but_normal_data_is_judged_tightly(product, suite):
    parsed = Product.parse(product)
    cases = {case.fitted(parsed, WITH_A_BIAS) for case, _ in gemm_cases(parsed, suite, 3, gpu=False)}
    loose = [case.id for case in cases if case.family != "normal" and not expect(case.task(parsed, "cpu")).is_tight]
    assert not loose
    assert all(GemmCase.parse(case.id) == case for case in cases)


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("family", ["sums", "cancelling", "zeros", "tiny", "large-sums", "large-results"])
def test_a_sum_has_one_right_result(product, family):
    expectation = expect(task_of(product, family))
    assert expectation.is_exact and expectation.exact.any()


@pytest.mark.parametrize("product", PRODUCTS)
def test_one_row_reads_back_every_code(product):
    (part,) = (part for part in task_of(product, "read-back", (1, 256, 512)).parts if part.a.rows)
    (column,) = part.a.levels[0].nonzero()[0].tolist()
    assert set(part.b.codes[:, column].tolist()) == set(finite_codes(part.b.factor))


def test_a_stalled_call_costs_a_quick_gemm_no_case():
    pace = GemmPace()
    for m, seconds in ((256, 200), (256, 0.001), (4, 200)):
        pace.record((m, 256, 512), seconds)
    assert pace.has_time_for((1025, 256, 8320)) and pace.has_time_for((4, 256, 16512))


def test_a_slow_gemm_gets_small_cases_until_its_time_is_up():
    pace = GemmPace()
    pace.record((256, 256, 512), 1)
    assert pace.has_time_for((16, 256, 512)) and not pace.has_time_for((1025, 256, 8320))
    for _ in range(60):
        pace.record((256, 256, 512), 1)
    assert not pace.has_time_for((16, 256, 512))


def test_a_gemm_that_goes_row_by_row_gets_large_weights_only_with_few_rows():
    pace = GemmPace()
    for m in (256, 1):
        pace.record((m, 256, 512), m / 100)
    assert pace.has_time_for((1, 256, 16512)) and not pace.has_time_for((64, 256, 16512))


LAYERS = ("fp8:block=1x128", "fp8:block=row,pow2=true", "fp8:block=tensor,element=e5m2", "int8", "int8:rule=centered")
LAYERS += (
    "int8:rule=minmax",
    "mxfp4",
    "mxfp4:rule=ceil",
    "mxfp8:rule=rceil",
    "nvfp4",
    "nvfp4:rule=mse",
    "nvfp4:scale=row",
)


@pytest.mark.parametrize("recipe", LAYERS)
def test_a_layers_recipe_gives_back_the_activations(recipe):
    for family in families_of(f"{recipe} @ fp8:block=row"):
        task = task_of(f"{recipe} @ fp8:block=row", family, needs=Needs(takes_x=True))
        (part,) = task.parts
        x = arguments_for(task, GemmKernel(lambda x: x), "cpu").tensors["x"]
        given = Task.of(task.product.a.recipe, x)
        decoded = given.grid.join(Evidence.of(given, reference.quantize(given, {})).decoded)
        is_used = part.b.values.any(0)
        torch.testing.assert_close(decoded[:, is_used], part.a.values[:, is_used], rtol=2**-21, atol=0, msg=family)
