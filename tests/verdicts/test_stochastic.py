"""Stochastic rounding, and kernels that return row-wise and column-wise output in one call."""

import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support import ROOT, assert_usage_error, backend, causes_in, check_run, results_of, samebits, task
from zoo import causes, check
from zoo.fused import BothWays, StochasticNvfp4, Training
from zoo.fused_faults import FUSED_FAULTS

from samebits.backends import reference
from samebits.harness.judge import judge
from samebits.harness.judge.noise import CELLS, FALSE_ALARMS, most_fixed_points_moved

STOCHASTIC = "nvfp4:rule=static6,block=1x16,rounding=stochastic"
FAULTS = {fault.name: fault.kernel for fault in FUSED_FAULTS}
SMALL = "--cases", "normal/128x256/bf16/0,halves/256x256/bf16/0", "--in-process"


@pytest.fixture(autouse=True)
def _kernels(_own_folder, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    Path("noisy_kernels.py").write_text(
        "from zoo import fused, fused_faults\n"
        "sound, other, both = fused.StochasticNvfp4(), fused.EightBitNoise(), fused.BothWays()\n"
        "faulty = {fault.name: fault.kernel() for fault in fused_faults.FUSED_FAULTS}\n"
        "fixed, truncating = faulty['seed-fixed'], faulty['columns-truncated']\n"
    )


@pytest.mark.parametrize("recipe", ["nvfp4", "mxfp4:rule=ceil", "mxfp8", "fp8:element=e5m2", "mxfp6:block=32x1"])
def test_the_probe_gives_every_element_a_chance_and_the_reference_passes(recipe):
    given = task(f"{recipe}{',' if ':' in recipe else ':'}rounding=stochastic", "fractions/256x256/bf16/0")
    judgement = judge(given, reference.quantize(given, {}))
    cells = judgement.draws.cell
    assert judgement.valid and (cells < CELLS).double().mean() > 0.9 and len(cells.unique()) >= 48


def test_the_manuals_smallest_bias_follows_from_the_probes_size():
    """The limit, and what a bias must have beyond it to be found with a probability of 0.999."""
    given = task(STOCHASTIC, "fractions/2048x2048/bf16/0")
    kernel = FAULTS["one-cell-leans"]()
    torch.manual_seed(0)
    output = reference.quantize(given, {})
    output.codes.copy_(kernel(given.x)["codes"])
    bias = judge(given, output).noise
    assert bias.limit < 0.02 and bias.seen - bias.expected == pytest.approx(0.025, abs=0.006)
    assert (
        2**-8 + (math.sqrt(math.log(2 * 1000 * 8 / FALSE_ALARMS)) + math.sqrt(math.log(1000))) / math.sqrt(2 * 69_000)
        < 0.027
    )


def test_a_few_moved_fixed_points_are_float32s_doing_and_many_are_a_fault():
    given = task(STOCHASTIC, "levels/128x256/bf16/0")
    output = reference.quantize(given, {})
    movable = ((output.codes & 7) == 2).view(-1, 16)
    blocks = movable.any(dim=1).nonzero()[:, 0]
    verdicts = []
    for block in blocks[: most_fixed_points_moved(given.x.numel()) + 1]:
        output.codes.view(-1, 16)[block, movable[block].nonzero()[0]] += 1
        verdicts.append(judge(given, output).valid)
    assert 4 < len(verdicts) < 16 and verdicts == [True] * (len(verdicts) - 1) + [False]


def test_a_code_beyond_the_two_neighbours_is_wrong_in_one_element():
    given = task(STOCHASTIC, "halves/16x32/bf16/0")
    output = reference.quantize(given, {})
    output.codes[0, 1] = 0
    assert judge(given, output).layers[0].wrong.tolist() == [0]


def test_two_sound_backends_pass_though_their_codes_differ_and_an_unsound_one_does_not():
    finished, document = results_of(
        "compare", "noisy_kernels.py:sound", "noisy_kernels.py:other", "--recipe", STOCHASTIC, *SMALL
    )
    assert finished.code == 0 and {result["verdict"] for result in document["results"]} == {"valid"}
    assert {stage["field"] for result in document["results"] for stage in result["stages"]} == {"amax", "scales"}
    finished, document = results_of(
        "compare", "noisy_kernels.py:sound", "noisy_kernels.py:fixed", "--recipe", STOCHASTIC, *SMALL
    )
    assert finished.code == 1 and causes_in(document) == {"fixed-seed"}
    reproducer = next(result["reproducer"] for result in document["results"] if result["reproducer"])
    assert samebits("replay", reproducer, "--backend", "noisy_kernels.py:fixed", "--in-process").code == 1


def test_under_a_recipe_that_rounds_to_nearest_a_sound_kernel_is_told_its_recipe_and_not_that_it_races():
    run = check_run(StochasticNvfp4(), "nvfp4", cases="normal,tiny/128x256/bf16/0")
    assert causes(run) == {"other-recipe"} and any(result.variation == "repeated" for result in run.results)
    assert "rounding=stochastic" in run.results[0].causes[0].text


def test_a_check_leaves_the_users_generator_as_it_was():
    state = torch.get_rng_state()
    assert check(StochasticNvfp4, {}, cases="normal/16x32/bf16/0").verdict == "valid"
    assert torch.equal(state, torch.get_rng_state())


def test_a_file_is_tested_for_bias_and_needs_no_seed():
    given = task(STOCHASTIC, "normal/512x512/bf16/0")
    for rounding, found in (("stochastic", set()), ("nearest", {"no-noise"})):
        output = reference.quantize(task(given.recipe.but(rounding=rounding), "normal/512x512/bf16/0"), {})
        save_file({"x": given.x, **output.fields()}, "out.safetensors")
        assert causes_in(results_of("judge", "out.safetensors", "--recipe", STOCHASTIC)[1]) == found


def test_fouroversix_is_sound_unless_it_chooses_a_candidate_after_drawing():
    backend("fouroversix_torch")
    for rule, found in (("static6", set()), ("mse", {"biased-rounding"})):
        recipe = f"nvfp4:rule={rule},block=1x16,rounding=stochastic"
        assert causes(check_run("fouroversix_torch", recipe, cases="fractions/1024x1024/bf16/0")) == found


@pytest.mark.parametrize("recipe", ["mxfp8:rule=rceil", "mxfp8:rule=rceil,block=32x1"])
def test_both_outputs_are_judged_whichever_the_recipe_describes(recipe):
    case = "normal/64x96/bf16/0"
    (sound,) = check_run(BothWays(), recipe, cases=case).results
    (faulty,) = check_run(FAULTS["columns-truncated"](), recipe, cases=case).results
    assert (sound.verdict, sound.judged, sound.remarks) == ("valid", 2 * 64 * 96 // 32, ())
    assert [cause.id for cause in faulty.causes] == ["truncation"] and faulty.excerpt.axis == "row,column"


def test_the_second_output_is_compared_and_recorded_too():
    arguments = "--recipe", "mxfp8:rule=rceil", "--cases", "normal/64x96/bf16/0", "--in-process"
    assert samebits("record", "noisy_kernels.py:truncating", *arguments, "-o", "saved").code == 0
    finished, document = results_of("compare", "saved", "noisy_kernels.py:both", *arguments)
    assert causes_in(document) == {"truncation"} and "in the column-wise output" in finished.out


def test_an_output_that_is_declared_plain_is_judged_without_the_transform():
    case = "normal/64x96/bf16/0"
    assert check(Training, Training.options, cases=case).verdict == "valid"
    assert causes(check(Training, {"transposed": True}, cases=case)) == {"no-transform"}
    assert_usage_error(samebits("check", "noisy_kernels.py:both,plain=rowwise", "--recipe", "mxfp8"), "plain= needs")
