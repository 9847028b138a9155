"""The pytest suite: one test per recipe, case and pair of backends. `test_backend_pairs.py` exposes it."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
import torch

from ..backends.errors import UsageError, choose, comma_list
from ..backends.registry import backend_names
from ..backends.spec.recipes import Recipe
from ..reports.model import REQUIREMENTS, BackendInfo, Run
from ..reports.text import describe, sentence
from .pytest_plugin import REMARK
from .run import known_files
from .run.known import KnownDifference, mark_known
from .run.plan import Request, make_plan
from .run.steps import jobs_for
from .run.supervisor import Supervisor, supervise
from .subjects.loading import load_caller
from .subjects.naming import split_specs
from .trials.jobs import Check, Description, Job, Step


@dataclass(frozen=True)
class Settings:
    jobs: dict[str, Job]
    """By test id."""
    known: list[KnownDifference]
    require: str
    required: list[str]


@cache
def _settings(config: pytest.Config) -> Settings:
    """Collection imports no library: whether one can run is found out by the first test that needs it."""
    option = config.option
    try:
        required = split_specs(option.require_backends)
        specs = list(dict.fromkeys([*backend_names(), *split_specs(option.samebits_backend), *required]))
        inputs = [Path(path) for path in option.samebits_input]
        request = Request(option.samebits_recipe, option.samebits_suite, (), option.samebits_seed, inputs)
        plan = make_plan(request, specs, torch.cuda.is_available(), "quick", variations=False)
        backends = [_offers_of(spec, plan.recipes) for spec in specs]
        whole = (job for item in plan.items for job in jobs_for(item, backends, pairs=True, alone=False))
        jobs = {_id(job, step): job.only(step) for job in whole for step in job.steps}
        require = choose(option.samebits_require, REQUIREMENTS, "requirement")
        return Settings(jobs, known_files.load([Path(path) for path in option.samebits_known]), require, required)
    except UsageError as error:
        pytest.exit(f"samebits: {error}", 2)


def _offers_of(spec: str, recipes: Sequence[Recipe]) -> Description:
    caller = load_caller(spec)
    return Description.of(caller.backend, BackendInfo(caller.name, spec=spec), recipes)


def _id(job: Job, step: Step) -> str:
    words = [job.recipe.slug, *step.specs, job.source.id]
    if step.check.operation != Check.operation:
        words.append(step.check.operation)
    return re.sub(r"[^\w.+-]+", "-", "-".join(words))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    settings = _settings(metafunc.config)
    if "job" in metafunc.fixturenames:
        metafunc.parametrize("job", settings.jobs.values(), ids=list(settings.jobs))
    if "entry" in metafunc.fixturenames:
        metafunc.parametrize(
            "entry", settings.known, ids=[f"{entry.backend}-{entry.cause}" for entry in settings.known]
        )


def gpu_of_this_worker() -> dict[str, str]:
    """Under pytest-xdist, the variable that leaves each worker one GPU, in turn."""
    name = os.environ.get("PYTEST_XDIST_WORKER", "")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = list(map(str, range(torch.cuda.device_count()))) if visible is None else comma_list([visible])
    if not name.startswith("gw") or not gpus:
        return {}
    return {"CUDA_VISIBLE_DEVICES": gpus[int(name[2:]) % len(gpus)]}


@pytest.fixture(scope="module")
def samebits_engine(pytestconfig: pytest.Config) -> Iterator[Supervisor]:
    option = pytestconfig.option
    try:
        supervisor = supervise(
            in_process=option.samebits_in_process, environment=gpu_of_this_worker(), emulate=option.samebits_emulate
        )
    except UsageError as error:
        pytest.exit(f"samebits: {error}", 2)
    with supervisor:
        yield supervisor


def _available(supervisor: Supervisor, settings: Settings, specs: tuple[str, ...]) -> tuple[BackendInfo, ...]:
    __tracebackhide__ = True
    infos = tuple(map(supervisor.info, specs))
    for info in infos:
        if info.reason and info.spec in settings.required:
            pytest.fail(f"Required backend {info.name} cannot run: {info.reason}", pytrace=False)
    for info in infos:
        if info.reason:
            pytest.skip(f"{info.name}: {info.reason}")
    return infos


def test_backend_pairs(job: Job, samebits_engine: Supervisor, request: pytest.FixtureRequest) -> None:
    settings = _settings(request.config)
    infos = _available(samebits_engine, settings, job.steps[0].specs)
    by_name = {info.name: info for info in infos}
    (result,) = samebits_engine.run(job)
    if result.verdict == "skipped":
        pytest.skip(result.reason)
    result = mark_known(result, settings.known, by_name, torch.__version__)
    request.node.user_properties += [(REMARK, remark) for remark in result.remarks]
    run = Run("", samebits_engine.environment(), infos, (result,), require=settings.require, excuses_known=True)
    if run.status(result) == "failed":
        pytest.fail("\n".join(describe(result, run)), pytrace=False)
    if run.status(result) == "known":
        pytest.xfail(f"known difference: {sentence(result.causes[0])}")


def test_known_difference_still_shows(
    entry: KnownDifference, samebits_engine: Supervisor, pytestconfig: pytest.Config
) -> None:
    specs = tuple(filter(None, (entry.backend, entry.witness.against)))
    if not entry.applies_to(_available(samebits_engine, _settings(pytestconfig), specs)[0], torch.__version__):
        pytest.skip("the entry is for another version or other hardware")
    testimony = entry.try_witness(entry.backend, samebits_engine.run)
    if testimony.declined:
        pytest.skip(testimony.declined)
    if testimony.complaint:
        pytest.fail(testimony.complaint, pytrace=False)
