import ast
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, task

from samebits.backends import reference
from samebits.backends.reference import codebook, nvfp4
from samebits.backends.reference.dialects import knobs_for, without_defects
from samebits.backends.reference.libraries import LIBRARIES, library_dialect
from samebits.cases.suites import family_names
from samebits.harness.judge import Evidence, amax_is_valid, judge_blocks
from samebits.harness.judge.nested import levels, offset_is_valid
from samebits.harness.judge.rules import Rule
from samebits.harness.run.plan import named_recipes

RECIPES = [recipe for recipe in named_recipes(["all", "nvfp4:bound=448"]) if recipe.block[1] <= 256]


def rough_reciprocal(x):
    """What a GPU's rcp.approx may give: off by up to an ulp, and exact for powers of two."""
    bits = x.view(torch.int32)
    error = torch.where((bits & 0x7FFFFF == 0) | ~x.isfinite() | ~x.reciprocal().isfinite(), 0, bits % 3 - 1)
    return (x.reciprocal().view(torch.int32) + error).view(torch.float32).nan_to_num(torch.nan, torch.inf)


@st.composite
def trials(draw):
    family = draw(st.sampled_from(["nvfp4", "nvfp4", "mxfp4", "mxfp6", "mxfp8", "fp8", "fp8", "codebook"]))
    recipe = draw(st.sampled_from([recipe for recipe in RECIPES if recipe.family == family]))
    if draw(st.booleans()):
        dialect = {name: draw(st.sampled_from(knob.values)) for name, knob in knobs_for(recipe).items()}
        if dialect.get("tensor-guard") == "nonzero":
            dialect["input"] = "exact"  # Together they make 0 * Inf of a subnormal tensor, which really is wrong.
        if recipe.nested:
            dialect["short-block"] = "same"  # A floor under one scale alone cannot be told from a wrong offset.
    else:
        dialect = library_dialect(
            draw(st.sampled_from(list(LIBRARIES))), recipe, draw(st.sampled_from(["cpu", "cuda"]))
        )
    shape = draw(st.sampled_from(["128x256", "37x201"]))
    parts = (
        st.sampled_from(family_names(recipe)),
        st.just(shape),
        st.sampled_from(["bf16", "fp16", "fp32"]),
        st.integers(0, 999),
    )
    return recipe, without_defects(recipe, dialect), "/".join(str(draw(part)) for part in parts)


@settings(max_examples=1200)
@given(trials())
def test_no_valid_dialect_is_ever_called_wrong(trial):
    recipe, dialect, case = trial
    given = task(recipe, case)
    with pytest.MonkeyPatch.context() as patch:
        for module in (nvfp4, codebook):
            patch.setattr(module, "approximate_reciprocal", rough_reciprocal)
        output = reference.quantize(given, dialect)
    if recipe.nested and dialect.get("mean") == "torch" and case.startswith("largest"):
        return  # A float32 sum overflows there: a defect of bitsandbytes, which the judge does report.
    assert amax_is_valid(given, output) and offset_is_valid(given, output)
    assert not any(judge_blocks(Evidence.of(*level)).any() for level in levels(given, output))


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
    assert [amax_is_valid(given, replace(output, amax=torch.tensor(a))) for a in (3.25, 3.2500002, 1.5)] == [
        True,
        False,
        False,
    ]


def imports_of(folder):
    for file in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                yield (
                    *file.relative_to(ROOT).parts[: -node.level],
                    *(node.module or "").split("."),
                    node.names[0].name,
                )


def test_the_judge_shares_no_rounding_code():
    assert not [parts for parts in imports_of("harness/judge") if "reference" in parts]
    assert not [file for file in (ROOT / "harness/judge").glob("*.py") if "float8" in file.read_text()]


@pytest.mark.parametrize(
    ("folder", "allowed"), [("backends", set()), ("cases", {"backends"}), ("reports", {"backends"})]
)
def test_imports_run_one_way(folder, allowed):
    assert {parts[0] for parts in imports_of(folder)} - {folder} == allowed
