"""What to change: in a backend that is wrong, or in one of two that should give the same bits."""

import re
import shlex
from collections.abc import Mapping

from ...backends import registry
from ...backends.adapters.base import Adapter
from ...backends.errors import UsageError
from ...backends.reference.dialects import knobs_for, settle
from ...backends.reference.formulas import filled_in
from ...backends.reference.knobs import Knob
from ...backends.spec import Recipe
from ..causes import entry_for, without_variation
from ..causes.gemms import GEMM_FIXES
from ..findings import Finding
from ..model import BackendInfo, Run

_DIVIDES_WITH_A_NUMBER = re.compile(r"(?<!\b1)(?<=\d) / |(?<!\b1) / \d")


def fix_for(finding: Finding, run: Run) -> str:
    cause = finding.cause
    if finding.example.is_of_a_gemm:
        return GEMM_FIXES.get(without_variation(cause.id)) or entry_for(cause.id).fix
    fix = entry_for(cause.id).fix or "Change one side so that it does as the other does."
    if knob := _knob_of(finding):
        recipe = Recipe.parse(finding.example.recipe)
        if cause.backend:
            fix = f"Change it so that it {_does(knob, knob.default, recipe)}."
        elif len(cause.shows) == 2 and set(cause.shows.values()) <= set(knob.choices):
            fix = _for_the_same_bits(knob, {run.info(name): value for name, value in cause.shows.items()}, recipe)
    if any("fast-math=true" in run.info(name).spec for name in finding.backends):
        fix += " It ran with fast-math=true, so try without that first."
    return fix


def has_a_defect(finding: Finding, name: str) -> bool:
    """Whether, in a difference between two valid outputs, that backend's value for the knob is a defect."""
    knob = _knob_of(finding)
    return knob is not None and finding.cause.shows.get(name) in knob.defects


def _knob_of(finding: Finding) -> Knob | None:
    """Stored results may hold a recipe that only a later release knows."""
    try:
        return knobs_for(Recipe.parse(finding.example.recipe)).get(finding.cause.id)
    except UsageError:
        return None


def _for_the_same_bits(knob: Knob, values: Mapping[BackendInfo, str], recipe: Recipe) -> str:
    """The side to change is one with a defect, or else the user's own, or else one that departs from the reference."""

    def reluctance(side: BackendInfo) -> tuple[bool, ...]:
        value = values[side]
        return value not in knob.defects, not side.is_users_own, side.spec == "reference", value == knob.default

    changed, kept = sorted(values, key=reluctance)
    if values[kept] in knob.defects:
        return f"Change both so that each {_does(knob, knob.default, recipe)}."
    for side, other in ((changed, kept), (kept, changed)):
        if not changed.is_users_own and (switch := _switch_to(values[other], knob, side, recipe)):
            return switch
    fix = f"Change {changed.name} so that it {_does(knob, values[kept], recipe)}."
    if changed.is_users_own and _DIVIDES_WITH_A_NUMBER.search(fix):
        fix += " In torch, make the number a tensor: with a Python number, it may multiply by a reciprocal instead."
    if kept.spec.partition(",")[0] == "reference" and not changed.is_users_own:
        follower = shlex.quote(f"{kept.spec},{knob.name}={values[changed]}")
        fix += f" Or compare it with {follower}, which does the same as it."
    return fix


def _switch_to(wanted: str, knob: Knob, side: BackendInfo, recipe: Recipe) -> str | None:
    """For a library that has the wanted value once its fast math is off."""
    if side.spec not in registry.BUILT_IN:
        return None
    usual = registry.load(side.spec)
    if not isinstance(usual, Adapter) or "fast_math" not in usual.options:
        return None
    exact = usual.with_options("fast-math=false")
    before, after = (settle(recipe, each.dialect(recipe, "cpu"))[knob.name] for each in (usual, exact))
    if before == wanted or after != wanted:
        return None
    variable, value = next(iter(exact.switches.items()))
    return f"Run {side.name} with {variable}={value}. To test that here, name it {side.spec},fast-math=false."


def _does(knob: Knob, value: str, recipe: Recipe) -> str:
    return filled_in(knob.values[value], recipe)
