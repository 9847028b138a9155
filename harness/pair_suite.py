"""The pytest suite: one test per recipe, case and pair of backends. `test_backend_pairs.py` exposes it."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import pytest
import torch

from ..backends.errors import UsageError, choose
from ..backends.protocol import decodes
from ..backends.registry import backend_names
from ..reports.model import REQUIREMENTS, BackendInfo, Run
from ..reports.text import describe, sentence
from .pytest_plugin import REMARK
from .run import known
from .run.plan import Request, jobs_for, make_plan
from .run.supervisor import Engine
from .subjects.loading import load_backend, split_specs
from .trials.session import Description, Job


@dataclass(frozen=True)
class Settings:
    jobs: dict[str, Job]
    """By test id."""
    known: list[known.KnownDifference]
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
        backends = []
        for spec in specs:
            backend = load_backend(spec)
            offered = frozenset(filter(backend.offers, plan.recipes))
            decoded = frozenset(recipe for recipe in offered if decodes(backend, recipe))
            backends.append(Description(BackendInfo(backend.name, spec=spec), offered, decoded))
        whole = (job for item in plan.items for job in jobs_for(item, backends, pairs=True, alone=False))
        jobs = {_id(job, group): replace(job, groups=(group,)) for job in whole for group in job.groups}
        require = choose(option.samebits_require, REQUIREMENTS, "requirement")
        return Settings(jobs, known.load([Path(path) for path in option.samebits_known]), require, required)
    except UsageError as error:
        pytest.exit(f"samebits: {error}", 2)


def _id(job: Job, group: tuple[str, ...]) -> str:
    words = (job.recipe.slug, *group, job.source.id, *[job.operation] * (job.operation != "quantize"))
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
    name, visible = os.environ.get("PYTEST_XDIST_WORKER", ""), os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = (
        list(map(str, range(torch.cuda.device_count()))) if visible is None else list(filter(None, visible.split(",")))
    )
    if not name.startswith("gw") or not gpus:
        return {}
    return {"CUDA_VISIBLE_DEVICES": gpus[int(name[2:]) % len(gpus)]}


@pytest.fixture(scope="module")
def samebits_engine(pytestconfig: pytest.Config) -> Iterator[Engine]:
    option = pytestconfig.option
    try:
        engine = Engine(
            in_process=option.samebits_in_process, environment=gpu_of_this_worker(), emulate=option.samebits_emulate
        )
    except UsageError as error:
        pytest.exit(f"samebits: {error}", 2)
    with engine:
        yield engine


def _available(engine: Engine, settings: Settings, specs: tuple[str, ...]) -> tuple[BackendInfo, ...]:
    __tracebackhide__ = True
    infos = tuple(map(engine.info, specs))
    for info in infos:
        if info.reason and info.spec in settings.required:
            pytest.fail(f"Required backend {info.name} cannot run: {info.reason}", pytrace=False)
    for info in infos:
        if info.reason:
            pytest.skip(f"{info.name}: {info.reason}")
    return infos


def test_backend_pairs(job: Job, samebits_engine: Engine, request: pytest.FixtureRequest) -> None:
    settings = _settings(request.config)
    infos = _available(samebits_engine, settings, job.groups[0])
    by_name = {info.name: info for info in infos}
    (result,) = samebits_engine.run(job)
    if result.verdict == "skipped":
        pytest.skip(result.reason)
    result = known.mark(result, settings.known, by_name, torch.__version__)
    request.node.user_properties += [(REMARK, remark) for remark in result.remarks]
    run = Run("", samebits_engine.environment(), infos, (result,), require=settings.require, excuses_known=True)
    if run.status(result) == "failed":
        pytest.fail("\n".join(describe(result, run)), pytrace=False)
    if run.status(result) == "known":
        pytest.xfail(f"known difference: {sentence(result.causes[0])}")


def test_known_difference_still_shows(
    entry: known.KnownDifference, samebits_engine: Engine, pytestconfig: pytest.Config
) -> None:
    specs = tuple(filter(None, (entry.backend, entry.witness.against)))
    if not entry.applies_to(_available(samebits_engine, _settings(pytestconfig), specs)[0], torch.__version__):
        pytest.skip("the entry is for another version or other hardware")
    try:
        complaint = entry.complaint(entry.backend, samebits_engine.run)
    except NotImplementedError as declined:
        pytest.skip(str(declined))
    if complaint:
        pytest.fail(complaint, pytrace=False)
