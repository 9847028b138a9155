"""Tests of the tester: every planted fault is found with its cause, and no correct kernel is accused."""

import pytest
from zoo import causes, check, named
from zoo.deployed import CORRECT_DEPLOYED
from zoo.deployed_faults import DEPLOYED_FAULTS
from zoo.faults import FAULTS
from zoo.field_faults import FIELD_FAULTS
from zoo.fused import CORRECT_FUSED
from zoo.fused_faults import FUSED_FAULTS
from zoo.kernels import CORRECT, Nvfp4, to_e2m1

from samebits.backends import Recipe
from samebits.reports.causes import CAUSES

ALL_FAULTS = FAULTS + FIELD_FAULTS + DEPLOYED_FAULTS


@pytest.mark.parametrize("kernel", [*CORRECT, *CORRECT_DEPLOYED], ids=lambda kernel: kernel.__name__)
@pytest.mark.slow
def test_correct_kernels_pass(kernel):
    run = check(kernel, kernel.options)
    assert (run.verdict, causes(run)) == ("valid", set())


@pytest.mark.parametrize("kernel", [*CORRECT, *CORRECT_DEPLOYED], ids=lambda kernel: kernel.__name__)
def test_correct_kernels_pass_a_few_hard_cases(kernel):
    run = check(kernel, kernel.options, cases="ties/128x256/fp32/0,zeros/128x256/bf16/0,outliers/37x201/bf16/0")
    assert (run.verdict, causes(run)) == ("valid", set())


def with_marks(fault):
    marks = [pytest.mark.gpu] * fault.needs_gpu + [pytest.mark.slow] * (fault not in FIELD_FAULTS)
    return pytest.param(fault, id=fault.name, marks=marks)


@pytest.mark.parametrize("fault", [with_marks(fault) for fault in ALL_FAULTS])
def test_faults_are_found_with_their_cause(fault):
    few = "normal/32x256/fp32/0,ties/32x256/fp32/0,zeros/32x256/bf16/0"  # The search for a fake's scales takes long.
    run = check(
        fault.kernel, fault.options(), **{"cases": few} if fault.name.startswith("fake") else {"suite": "quick"}
    )
    if fault.cause not in causes(run):
        run = check(fault.kernel, fault.options())
    ids = [cause.id for result in run.results for cause in result.causes]
    commonest = max(ids, key=ids.count, default=None)
    assert run.verdict == "wrong" and fault.cause in causes(run)
    assert commonest == fault.cause and causes(run) <= CAUSES.keys()


def some_cases(kernel):
    """Every kind of thing that the default check would try, in less time."""
    recipe = Recipe.parse(kernel.recipe)
    if recipe.stochastic:
        return "normal/32x256/fp16/0,levels/128x256/bf16/0,fractions/1024x1024/bf16/0,halves/256x256/bf16/0"
    families = ["normal", "ties", *([recipe.transform.stressed_by] if recipe.transform else [])]
    return ",".join(["outliers/37x201/bf16/0", *(f"{family}/64x256/bf16/0" for family in families)])


@pytest.mark.parametrize("kernel", CORRECT_FUSED, ids=lambda kernel: kernel.__name__)
def test_correct_fused_and_stochastic_kernels_pass(kernel):
    is_slow = "stochastic" in kernel.recipe or kernel.__name__.startswith("Fake")
    run = check(kernel, kernel.options, **{"cases": some_cases(kernel)} if is_slow else {"suite": "quick"})
    assert (run.verdict, causes(run)) == ("valid", set())


@pytest.mark.parametrize("fault", FUSED_FAULTS, ids=lambda fault: fault.name)
@pytest.mark.slow
def test_faults_of_fused_and_stochastic_kernels_are_found_and_get_no_other_name(fault):
    slight = fault.name in ("one-cell-leans", "four-bit-noise")
    cases = "fractions/2048x2048/bf16/0" if slight else some_cases(fault.kernel)
    assert named(check(fault.kernel, fault.options(), cases=cases)) == {fault.cause}


@pytest.mark.slow
def test_a_fault_that_no_knob_describes_is_not_put_down_to_one_that_fits_by_chance():
    class LowThreshold(Nvfp4):
        def cast(self, u):
            return to_e2m1(u) + ((u.abs() >= 1.74) & (u.abs() < 1.75))

    assert causes(check(LowThreshold, {}, cases="normal,boundaries,ties")) == {"unexplained-nearest"}


def test_a_leak_is_no_matter_of_position_where_every_block_leaks():
    (fault,) = (fault for fault in FAULTS if fault.name == "tiny-scale-spills")
    assert causes(check(fault.kernel, {}, cases="smallest/128x256/bf16/0")) == {"neighbours"}
