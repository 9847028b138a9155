"""The pytest suite: one test per recipe, case and pair of backends. `test_backend_pairs.py` exposes it."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
import torch

from ..backends.errors import UsageError, choose, comma_list, one_line
from ..backends.machine.hardware import has_gpu
from ..backends.registry import backend_names
from ..backends.spec import Recipe
from ..reports.model import REQUIREMENTS, BackendInfo, Run, Skip, Verdict
from ..reports.plain import as_text
from ..reports.wording.accounts import deciding_headline
from ..reports.wording.next_steps import IN_THE_PAIR_SUITE
from ..reports.wording.outline import failure_outline
from ..reports.words import printable
from .pytest_plugin import report_to_pytest
from .run import known_files
from .run.known import Excuses, KnownDifference
from .run.mode import Mode, allowed_causes
from .run.plan import Request, make_plan
from .run.steps import jobs_for
from .run.supervisor import Supervisor, supervise
from .subjects.loading import load_caller
from .subjects.naming import split_specs
from .subjects.remote import RemoteCaller
from .trials.jobs import Check, Description, Job, Step


@dataclass(frozen=True)
class Settings:
    jobs: dict[str, Job]
    """By test id."""
    known: list[KnownDifference]
    mode: Mode
    absent: dict[str, str]
    """The backends that plainly cannot run here and that nobody has named, with the reason. Each is one skip."""


@cache
def _settings(config: pytest.Config) -> Settings:
    """Collection imports no library: whether one that is installed can run is found out by the first test."""
    option = config.option
    try:
        required = split_specs(option.samebits_require_backends)
        added = split_specs(option.samebits_backend)
        specs = list(dict.fromkeys([*backend_names(), *added, *required]))
        words = set(re.findall(r"[\w.]+", option.keyword.lower())) - {"and", "or", "not"}
        mode = Mode(
            pairs=True,
            alone=False,
            require=choose(option.samebits_require or "identical", REQUIREMENTS, "requirement"),
            allow=allowed_causes(option.samebits_allow),
            required=[*required, *added],
            named=[spec for spec in specs if spec.lower() in words],
        )
        inputs = [Path(path) for path in option.samebits_input]
        request = Request(option.samebits_recipe, option.samebits_suite, (), option.samebits_seed, inputs)
        plan = make_plan(request, specs, has_gpu(), "quick", variations=False)
        backends = []
        absent = {}
        for spec in specs:
            description, reason = _offers_of(spec, plan.recipes, option.samebits_emulate is not None)
            selected = any(word in spec.lower() for word in words) or any(f"-{spec}-" in arg for arg in config.args)
            if reason and not (description.loaded and (selected or spec in mode.required)):
                absent[spec] = reason
            else:
                backends.append(description)
        known = known_files.load([Path(path) for path in option.samebits_known])
        causes = {entry.cause for entry in known}
        whole = (job for item in plan.items for job in jobs_for(item, backends, mode, causes))
        jobs = {_id(job, step): job.only(step) for job in whole for step in job.steps}
        return Settings(jobs, [entry for entry in known if entry.backend not in absent], mode, absent)
    except UsageError as error:
        pytest.exit(f"samebits: {error}", 2)


def _offers_of(spec: str, recipes: Sequence[Recipe], emulating: bool) -> tuple[Description, str | None]:
    caller = load_caller(spec)
    backend = caller.backend
    info = BackendInfo(caller.name, spec=spec)
    try:
        description = Description.of(backend, info, recipes)
    except UsageError:
        raise
    except Exception as error:
        return Description(info, loaded=False), f"is broken: it raised {one_line(error)}"
    if not description.loaded:
        return description, backend.availability().reason
    elsewhere = isinstance(caller, RemoteCaller) or (emulating and backend.may_use_blackwell)
    return description, None if elsewhere else backend.ruled_out()


def _id(job: Job, step: Step) -> str:
    words = [job.recipe.slug, *step.specs, job.source.id]
    if step.check.operation != Check.operation:
        words.append(step.check.operation)
    return re.sub(r"[^\w.+-]+", "-", "-".join(words))


def generate_tests(metafunc: pytest.Metafunc) -> None:
    settings = _settings(metafunc.config)
    if "job" in metafunc.fixturenames:
        metafunc.parametrize("job", settings.jobs.values(), ids=list(settings.jobs))
    if "entry" in metafunc.fixturenames:
        ids = [f"{entry.backend}-{entry.cause}" for entry in settings.known]
        metafunc.parametrize("entry", settings.known, ids=ids)
    if "absent" in metafunc.fixturenames:
        metafunc.parametrize("absent", settings.absent)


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
        gpu = gpu_of_this_worker()
        supervisor = supervise(in_process=option.samebits_in_process, environment=gpu, emulate=option.samebits_emulate)
    except UsageError as error:
        pytest.exit(f"samebits: {error}", 2)
    with supervisor:
        yield supervisor


@cache
def _excuses(config: pytest.Config, supervisor: Supervisor) -> Excuses:
    return Excuses(_settings(config).known, supervisor, torch.__version__)


def _available(supervisor: Supervisor, mode: Mode, specs: Sequence[str]) -> tuple[BackendInfo, ...]:
    __tracebackhide__ = True
    infos = tuple(map(supervisor.info, specs))
    for info in infos:
        if info.reason and info.spec in mode.required:
            pytest.fail(f"Required backend {info.name} cannot run: {info.reason}", pytrace=False)
    for info in infos:
        if info.reason:
            pytest.skip(f"{info.name}: {info.reason}")
    return infos


def test_backend_pairs(job: Job, samebits_engine: Supervisor, pytestconfig: pytest.Config) -> None:
    mode = _settings(pytestconfig).mode
    infos = _available(samebits_engine, mode, job.steps[0].specs)
    (result,) = samebits_engine.run(job)
    result = _excuses(pytestconfig, samebits_engine).mark(result, {info.name: info for info in infos})
    run = Run(
        "",
        samebits_engine.environment(),
        infos,
        (result,),
        require=mode.require,
        excuses_known=True,
        allow=mode.allow,
        required=tuple(info.name for info in infos if info.spec in (*mode.required, *mode.named)),
    )
    report_to_pytest(run, sums_up=True)
    if result.skip is Skip.UNREADABLE:
        pytest.fail(printable(result.reason), pytrace=False)
    if run.status(result) == "failed":
        pytest.fail(as_text(failure_outline(run, IN_THE_PAIR_SUITE)), pytrace=False)
    if result.verdict is Verdict.SKIPPED:
        pytest.skip(result.reason)
    if run.status(result) == "known":
        pytest.xfail(f"known difference: {deciding_headline(result, run)}")


def test_backend_can_run(absent: str, pytestconfig: pytest.Config) -> None:
    """Stands for all the pairs of a backend that cannot."""
    settings = _settings(pytestconfig)
    if absent in settings.mode.required:
        pytest.fail(f"Required backend {absent} cannot run: {settings.absent[absent]}", pytrace=False)
    pytest.skip(f"{absent}: {settings.absent[absent]}")


def test_known_difference_still_shows(
    entry: KnownDifference, samebits_engine: Supervisor, pytestconfig: pytest.Config
) -> None:
    (info,) = _available(samebits_engine, _settings(pytestconfig).mode, [entry.backend])
    if not entry.applies_to(info, torch.__version__):
        pytest.skip("the entry is for another version or other hardware")
    testimony = _excuses(pytestconfig, samebits_engine).testimony(entry, info)
    if testimony.out_of_reach:
        pytest.skip(testimony.out_of_reach)
    if testimony.complaint and entry.is_on_trial(info, torch.__version__):
        pytest.skip(entry.mended_in(info))
    if testimony.complaint:
        pytest.fail(testimony.complaint, pytrace=False)
