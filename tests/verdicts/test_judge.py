from dataclasses import replace

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import task

from samebits.backends import Recipe, reference
from samebits.backends.reference import codebook, integer, nvfp4_orders, nvfp4_tensor
from samebits.backends.reference.dialects import knobs_for, without_defects
from samebits.backends.reference.libraries import dialect_from
from samebits.backends.registry import library_dialects
from samebits.backends.spec.families import RECIPE_FAMILIES, Family, Scheme, conflict_in
from samebits.cases.suites import family_names
from samebits.harness.judge import judge
from samebits.harness.judge.allowances import ALLOWANCES
from samebits.harness.judge.blocks import judge_blocks
from samebits.harness.judge.evidence import Evidence
from samebits.harness.judge.rules import Rule
from samebits.harness.run.plan import named_recipes

RECIPES = [recipe for recipe in named_recipes(["all", "nvfp4:bound=448"]) if recipe.block[1] <= 256]


def rough_reciprocal(x):
    """What a GPU's rcp.approx may give: off by up to an ulp, and exact for powers of two."""
    bits = x.view(torch.int32)
    error = torch.where((bits & 0x7FFFFF == 0) | ~x.isfinite() | ~x.reciprocal().isfinite(), 0, bits % 3 - 1)
    return (x.reciprocal().view(torch.int32) + error).view(torch.float32).nan_to_num(torch.nan, torch.inf)


@st.composite
def deployed_recipes(draw):
    """Any combination of the options that `--recipe all` only samples."""
    family = draw(st.sampled_from(["nvfp4", "nvfp4", "mxfp4", "mxfp8", "fp8", "fp8", "int8", "int4"]))
    values = {key: option.listed for key, option in RECIPE_FAMILIES[family].options.items()}
    values["before"] = ("none",)  # test_fused.py has the others.
    if "tensor" in values["block"]:
        values["block"] = ("row", "column", "tensor", "1x32", "1x128", "8x24")
    if family == "fp8":
        values["bound"] = ("224", "240")
    chosen = {key: draw(st.sampled_from(listed)) for key, listed in values.items()}
    if draw(st.booleans()):
        chosen.pop("bound", None)
    assume(not conflict_in(chosen))
    return Recipe.parse(f"{family}:" + ",".join(map("=".join, chosen.items())))


@st.composite
def usual_recipes(draw):
    family = draw(st.sampled_from(["nvfp4", "nvfp4", "mxfp4", "mxfp6", "mxfp8", "fp8", "fp8", "codebook"]))
    return draw(st.sampled_from([recipe for recipe in RECIPES if recipe.family == family]))


@st.composite
def trials(draw, recipes):
    recipe = draw(recipes)
    if draw(st.booleans()):
        dialect = {name: draw(st.sampled_from(list(knob.values))) for name, knob in knobs_for(recipe).items()}
        if dialect.get("tensor-guard") == "nonzero":
            # With flushing, it makes 0 * Inf of a tiny tensor, which really is wrong.
            dialect |= {name: knobs_for(recipe)[name].default for name in ("input", "subnormal-steps")}
        if recipe.family == "codebook" and float(dialect["epsilon"]) > 1e-8:
            dialect["stored-amax"] = "floored"  # Under the divisor alone, such a floor shrinks gradients.
        if dialect.get("tensor-scale", "").startswith("T(") and "/A" in dialect["scale-order"]:
            del dialect["scale-order"]  # Its scales would not be made with the tensor scale that it stores.
        if recipe.nested:
            dialect["short-block"] = "same"  # A floor under one scale alone cannot be told from a wrong offset.
        if recipe.nested and float(dialect["epsilon"]) > 1e-8:
            del dialect[
                "epsilon"
            ]  # The floored scale is not stored, so the judge sees a floor under the divisor alone.
    else:
        table = library_dialects()[draw(st.sampled_from(list(library_dialects())))]
        dialect = dialect_from(table, recipe, draw(st.sampled_from(["cpu", "cuda"])))
    shape = draw(st.sampled_from(["128x256", "37x201"]))
    parts = (
        st.sampled_from(family_names(recipe)),
        st.just(shape),
        st.sampled_from(["bf16", "fp16", "fp32"]),
        st.integers(0, 999),
    )
    return recipe, without_defects(recipe, dialect), "/".join(str(draw(part)) for part in parts)


def assert_is_valid(recipe, dialect, case):
    given = task(recipe, case)
    with pytest.MonkeyPatch.context() as patch:
        for module in (nvfp4_orders, nvfp4_tensor, integer, codebook):
            patch.setattr(module, "approximate_reciprocal", rough_reciprocal)
        output = reference.quantize(given, dialect)
    if recipe.nested and dialect.get("mean") == "torch" and case.startswith("largest"):
        return  # A float32 sum overflows there: a defect of bitsandbytes, which the judge does report.
    assert judge(given, output).valid


@settings(max_examples=1200)
@given(trials(usual_recipes()))
def test_no_valid_dialect_is_ever_called_wrong(trial):
    assert_is_valid(*trial)


@settings(max_examples=1200)
@given(trials(deployed_recipes()))
@pytest.mark.slow
def test_nor_is_one_with_given_scales_whole_rows_integers_or_experts(trial):
    assert_is_valid(*trial)


def broken_rule(recipe, values, **changes):
    """The rule broken by the first block once `code` (of the second element) or `scale` is replaced."""
    given = task(recipe, [values])
    output = reference.quantize(given, {})
    output.codes[0, 1] = changes.get("code", output.codes[0, 1])
    output.scales.view(-1)[0] = changes.get("scale", output.scales.view(-1)[0])
    return judge_blocks(Evidence.of(given, output))[0]


@pytest.mark.parametrize(
    ("recipe", "values", "changes", "rule"),
    [
        ("mxfp4", [6, 2.5], {"code": 5}, Rule.TIE),
        ("mxfp4", [6, 2.5000002], {"code": 4}, Rule.NEAREST),
        ("mxfp4", [6, 7.5], {"code": 6}, Rule.SATURATION),
        ("mxfp4", [6, 0], {"code": 16}, Rule.NO_SUCH_CODE),
        ("mxfp4", [6, 0], {"code": 8}, 0),
        ("mxfp4", [0, 0], {"code": 11}, Rule.NEAREST),
        ("mxfp4", [0, 0], {"scale": 127}, 0),
        ("mxfp4", [0, 0], {"scale": 255}, Rule.NOT_FINITE),
        ("mxfp4:rule=rceil", [6, 0], {"scale": 128}, Rule.SCALE),
        ("mxfp8:element=e5m2", [1, 1], {"code": 0x7C}, Rule.NOT_FINITE),
        ("nvfp4", [2688, 2.5 * 448], {"code": 5}, 0),
        ("nvfp4", [6, 2.5, *[0] * 14, 2688], {"code": 5}, Rule.TIE),
        ("nvfp4", [2688, 2.5001 * 448], {"code": 4}, Rule.NEAREST),
        ("nvfp4:rule=mse", [0, 40, 30, 20, 10, *[0] * 11, 1536], {"scale": 0x4F}, Rule.SCALE),
        ("fp8", [3, 0], {"scale": 3 / 448 * (1 + 2**-22)}, 0),
        ("fp8", [3, 0], {"scale": 3 / 448 * (1 + 2**-18)}, Rule.SCALE),
        ("int8", [127, 2.5], {"code": 3}, 0),
        ("int8", [127, 2.499], {"code": 3}, Rule.NEAREST),
        ("int8", [127, 2], {"scale": 127 / 127.5}, Rule.SCALE),
        ("int4", [7, 0], {"code": 8}, Rule.NO_SUCH_CODE),
        ("fp8:element=e4m3fnuz", [1, -0.0], {"code": 128}, Rule.NOT_FINITE),
        ("codebook:map=fp4", [12, 5], {"code": 4}, 0),
        ("codebook:map=fp4", [12, 5], {"code": 5}, 0),
        ("codebook:map=fp4", [12, 5.001], {"code": 4}, Rule.NEAREST),
    ],
)
def test_each_rule(recipe, values, changes, rule):
    assert broken_rule(recipe, values, **changes) == rule


def test_the_worse_four_over_six_candidate_is_wrong():
    given = task("nvfp4:rule=mse", [[10, 20, 30, 40, *[0] * 12, 1536]])
    output = reference.quantize(given, {"selection": "always-6"})
    assert judge_blocks(Evidence.of(given, output))[0] == Rule.SELECTION


def test_amax_is_exact():
    given = task("nvfp4", [[1.5, -3.25]])
    output = reference.quantize(given, {})
    amaxes = (3.25, 3.2500002, 1.5)
    assert [judge(given, replace(output, amax=torch.tensor(amax))).valid for amax in amaxes] == [True, False, False]


def test_a_scheme_without_rules_is_not_judged_as_another(monkeypatch):
    monkeypatch.setitem(
        RECIPE_FAMILIES, "log8", Family(Scheme("logarithmic"), {}, {"element": "e4m3", "block": "1x32"})
    )
    output = reference.quantize(task("fp8", [[1.0, 2.0]]), {})
    with pytest.raises(KeyError, match="logarithmic"):
        judge(task("log8", [[1.0, 2.0]]), output)


# For each allowance, a valid kernel and a case that need it.
NEEDED_BY = {
    "rounding": ("nvfp4", {}, "boundaries/128x256/fp32/0"),
    "fp4-threshold": ("codebook:map=fp4", {"search": "thresholds"}, [[1, 0.0026041698]]),
    "logarithm": ("mxfp4", {"exponent-method": "log2"}, [[2.0**100 * (1 - 2**-19)]]),
    "even-threshold": ("mxfp8:rule=even", {"even-threshold": "1.75"}, [[1.8]]),
    "narrow-scale": ("int8", {"scale-type": "input"}, "normal/4x64/bf16/0"),
    "inner-bound": ("int8:scale=given", {"saturation": "bound"}, "normal/8x64/bf16/0"),
    "finite-value": ("mxfp4:rule=rceil", {"saturation": "fp32-max"}, [[3.3e38]]),
    "overflowed-range": ("int8:rule=minmax", {}, [[3e38, -3e38]]),
    "amax-floor": ("fp8", {"epsilon": "1e-4"}, [[5e-5]]),
    "minimum-scale": ("nvfp4", {"scale-floor": "2^-6"}, [[0.02, *[0] * 15, 2688]]),
    "underflowed-scale": ("nvfp4", {"zero-scale": "0.125"}, [[0.005, *[0] * 15, 2688]]),
    "unusable-scale": ("nvfp4", {"zero-scale-codes": "saturated"}, [[0.0, 0.005, *[0] * 14, 2688]]),
    "flushed-block": ("fp8", {"zero-scale": "1"}, [[0.0]]),
    "floored-divisor": ("codebook:map=nf4", {"epsilon": "1e-8"}, [[5e-9]]),
    "subnormal-input": ("mxfp8", {"input": "flush-subnormals"}, [[2.0**-120, 2.0**-127]]),
    "tiny-tensor": ("nvfp4", {}, "smallest/128x256/bf16/0"),
    "floored-selection": ("nvfp4:rule=mse", {"scale-floor": "2^-6"}, "tiny/128x256/fp32/0"),
    "overflowed-selection": ("nvfp4:rule=mse", {}, "largest/128x256/fp32/0"),
    "non-finite-input": ("fp8", {}, "nan/128x256/bf16/0"),
}

# `summation` is a bound on the worst case, which no test draws. The others are about a whole output, and are tested
# with fused, stochastic and fake kernels.
NOT_BY_BLOCK = ("summation", "transform", "noise-bits", "noise-rounding", "narrow-decoding")


@pytest.mark.parametrize("allowance", [a for a in ALLOWANCES if a.id not in NOT_BY_BLOCK], ids=lambda a: a.id)
def test_a_valid_kernel_needs_the_allowance(allowance):
    recipe, dialect, source = NEEDED_BY[allowance.id]
    given = task(recipe, source)
    evidence = Evidence.of(given, reference.quantize(given, dialect))
    assert not judge_blocks(evidence).any()
    assert judge_blocks(replace(evidence, withheld=frozenset([allowance]))).any()
