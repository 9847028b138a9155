"""The judge's first passes may only clear blocks."""

import pytest
import torch
from support import DEPLOYED_RECIPES, task

from samebits.backends import reference
from samebits.backends.reference.dialects import knobs_for
from samebits.backends.spec.formats import raw_bits
from samebits.cases.suites import COMMON_RECIPES, family_names
from samebits.harness.judge import screen, screen_cpu
from samebits.harness.judge.blocks import judge_unscreened
from samebits.harness.judge.evidence import Evidence
from samebits.harness.run.plan import named_recipes

MORE = ("nvfp4:rule=static4,block=16x16", "nvfp4:rule=absmax,block=1x16")
SCREENED = [recipe for recipe in named_recipes([*COMMON_RECIPES, *DEPLOYED_RECIPES, *MORE]) if not recipe.nested]
DTYPES = ("fp32", "bf16", "fp16")


@pytest.mark.parametrize("recipe", SCREENED, ids=lambda recipe: recipe.slug)
@pytest.mark.parametrize(
    ("first_pass", "device", "shape"),
    [
        pytest.param(screen_cpu, "cpu", "32x256", id="cpu"),
        pytest.param(screen, "cuda", "256x256", id="cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_screen_never_clears_a_block_that_the_judge_would_accuse(first_pass, device, shape, recipe):
    defects = [{name: value} for name, knob in knobs_for(recipe).items() for value in knob.defects]
    defects = [dialect for dialect in defects if device == "cuda" or "rcp~" not in str(dialect)]
    families, accused = family_names(recipe), 0
    for number, dialect in enumerate(defects):
        for family in ("ties", families[number % len(families)]):
            given = task(recipe, f"{family}/{shape}/{DTYPES[number % 3]}/{number}", device)
            evidence = Evidence.of(given, reference.quantize(given, dialect))
            assert first_pass.can_screen(evidence)
            wrong = judge_unscreened(evidence) > 0
            assert not (first_pass.cleared(evidence) & wrong).any(), (dialect, family)
            accused += int(wrong.sum())
    for number, family in enumerate(families):  # With single bits flipped.
        given = task(recipe, f"{family}/{shape}/{DTYPES[number % 3]}/0", device)
        output = reference.quantize(given, {})
        for field in (output.codes.view(torch.uint8), raw_bits(output.scales)):
            field.view(-1)[:: 1 + field.numel() // 60] ^= 1 << number % 8
        evidence = Evidence.of(given, output)
        assert not (first_pass.cleared(evidence) & (judge_unscreened(evidence) > 0)).any(), family
    given = task(recipe, "normal/1024x1024/bf16/0", device)
    live = Evidence.of(given, reference.quantize(given, {}))
    assert accused and first_pass.cleared(live)[live.finite].float().mean() > 0.99
