"""The engine: takes jobs, which are plain data, and runs them in this process. Usually that is a worker."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from ...backends.machine import hardware, nvrtc
from ...backends.protocol import Quantized, Quantizer, Task, decodes
from ...backends.spec.recipes import Recipe
from ...cases.case import Source, expert_tokens
from ...reports.model import BackendInfo, Cause, Result, Verdict
from ..diagnosis.explain import Explanation, explain
from ..stored import reproducer, storage
from ..stored.recording import About
from ..subjects.calls import Outcome
from ..subjects.loading import load_backend
from ..subjects.subject import EXPERIMENT, Subject, Watch
from .accuracy import Accuracy, measure
from .decoders import DecoderTrial, round_trip
from .script import standalone
from .shrink import shrink
from .trial import Trial


@dataclass(frozen=True)
class Job:
    """One input, and what to do with it."""

    recipe: Recipe
    source: Source
    groups: tuple[tuple[str, ...], ...]
    """Backends, as typed: a pair is compared, and a single one is judged."""
    operation: str = "quantize"
    """Or `dequantize`, or `round-trip`."""
    variation: str | None = None
    tolerance: tuple[float, float] | None = None
    """For `round-trip`."""


@dataclass(frozen=True)
class Description:
    info: BackendInfo
    offers: frozenset[Recipe] = frozenset()
    decodes: frozenset[Recipe] = frozenset()


class Session:
    def __init__(self, watch: Watch, device: str | None = None) -> None:
        self.device, self._watch = device or hardware.best_device(), watch
        self._subjects: dict[str, Subject] = {}
        self._current: tuple[tuple[Recipe, Source], Trial] | None = None
        self._decoders: DecoderTrial | None = None

    def add(self, spec: str, backend: Quantizer, name: str | None = None) -> Subject:
        self._subjects[spec] = self.new_subject(backend, name or backend.name)
        return self._subjects[spec]

    def new_subject(self, backend: Quantizer, name: str) -> Subject:
        return Subject(backend, name, self.device, self._watch)

    def subject(self, spec: str, name: str | None = None) -> Subject:
        if spec not in self._subjects:
            with self._watch(name or spec):
                backend = load_backend(spec)
            self.add(spec, backend, name)
        return self._subjects[spec]

    @cached_property
    def _environment(self) -> dict[str, str]:
        return storage.environment() | ({"hardware": hardware.describe_cpu()} if self.device == "cpu" else {})

    def environment(self) -> dict[str, str]:
        return self._environment

    def notes(self) -> list[str]:
        if self.device == "cuda" and (reason := nvrtc.availability().reason):
            return [
                f"Cases were generated, compared and judged in plain torch, which is slower. The fused way: {reason}"
            ]
        return []

    def describe(self, spec: str, recipes: Sequence[Recipe], taken: Sequence[str] = ()) -> Description:
        """A backend whose name is `taken` goes by all that was typed, options included."""
        subject = self.subject(spec)
        subject.name, backend = spec if subject.name in taken else subject.name, subject.backend
        found = subject.availability()
        if self.device == "cpu" and backend.device == "cuda" and not found.reason:
            found = replace(found, reason="runs on the GPU, and --device cpu was given")
        offered = frozenset(recipe for recipe in recipes if backend.offers(recipe))
        info = BackendInfo(subject.name, found.version, found.reason, found.install, subject.hardware, spec)
        return Description(info, offered, frozenset(recipe for recipe in offered if decodes(backend, recipe)))

    def run(self, job: Job, names: Mapping[str, str], excluded: Mapping[str, Outcome]) -> list[Result]:
        """`names` is by spec. `excluded` says what to report for backends that must not be called again."""
        groups = [[self._prepared(spec, names[spec], excluded) for spec in group] for group in job.groups]
        try:
            trial = self._trial(job)
        except NotImplementedError as error:
            return skipped(job, names, str(error))
        with torch.no_grad():
            return [_with_remarks(self._result(trial, job, group), group, job.recipe) for group in groups]

    def _prepared(self, spec: str, name: str, excluded: Mapping[str, Outcome]) -> Subject:
        if spec not in self._subjects and name not in excluded:  # A new worker: import the library quietly again.
            self.subject(spec, name).availability()
        subject = self.subject(spec, name)
        subject.excluded, subject.fragile = excluded.get(name), EXPERIMENT + name in excluded
        return subject

    def _trial(self, job: Job) -> Trial:
        if self._current is None or self._current[0] != (job.recipe, job.source):
            self._current = self._decoders = None  # One input in memory at a time.
            try:
                task = job.source.task(job.recipe, self.device)
            except (MemoryError, RuntimeError) as error:
                if "allocate" not in str(error) and not isinstance(error, MemoryError):
                    raise
                raise NotImplementedError("the input does not fit in memory") from error
            self._current = (job.recipe, job.source), Trial(task, job.source.id)
        return self._current[1]

    def _result(self, trial: Trial, job: Job, group: Sequence[Subject]) -> Result:
        if job.operation == "dequantize":
            self._decoders = self._decoders or DecoderTrial(trial)
            return self._decoders.run(group)
        if job.operation == "round-trip":
            assert job.tolerance
            return round_trip(trial, group[0], *job.tolerance)
        if job.variation:
            return trial.vary(group[0], job.variation)
        return trial.compare(*group) if len(group) == 2 else trial.check(group[0])

    def shrink(
        self, job: Job, infos: Sequence[BackendInfo], cause: Cause, folder: Path
    ) -> tuple[str, str | None] | None:
        """Saves the smallest input on which `infos` still show the cause. Returns its path, and its script's."""
        group = [self._prepared(info.spec, info.name, {}) for info in infos]

        def shown(task: Task) -> Cause | None:
            causes = self._result(Trial(task, ""), job, group).causes
            return next((found for found in causes if (found.id, found.verdict) == (cause.id, cause.verdict)), None)

        task = self._trial(job).task
        if (first := shown(task)) is None:
            return None
        task = shrink(task, first.first_block, lambda candidate: shown(candidate) is not None)
        last, trial = shown(task) or first, Trial(task, "")
        output = next(iter(trial.outcome(group[0]).outputs), None)
        extras = (job.variation, task.tokens, task.layout, task.alignment)
        header = reproducer.Header(
            str(job.recipe), tuple(infos), cause.id, last.text, job.source.id, self.environment(), *extras
        )
        who = "-vs-".join(re.sub(r"\W+", "_", Path(info.name).name).strip("_")[:60] for info in infos)
        path = folder / f"{who}-{job.recipe.slug}-{cause.id}.safetensors"
        reproducer.write(path, header, task, output)
        script = None
        if cause.verdict is Verdict.WRONG and output:
            script = standalone(
                group[0].backend, task, header, path, output, trial.expected(group[0]), last.first_block
            )
        if script:
            storage.write_file(path.with_suffix(".py"), script)
        return str(path), script and str(path.with_suffix(".py"))

    def explain(self, info: BackendInfo, recipe: Recipe, seed: int) -> Explanation:
        subject = self._prepared(info.spec, info.name, {})
        explanation = explain(subject, recipe, seed)
        return replace(explanation, remarks=subject.remarks(recipe))

    def accuracy(self, info: BackendInfo, inputs: Sequence[tuple[Recipe, Source]]) -> list[Accuracy]:
        return list(measure(self._prepared(info.spec, info.name, {}), inputs))

    def gated(self, info: BackendInfo, recipes: Sequence[Recipe]) -> dict[Recipe, str]:
        """The recipes for which the backend takes no ordinary matrix on this machine, with its reason."""
        subject, gated = self.subject(info.spec), {}
        for recipe in recipes:
            tensors = (torch.empty(256, 256, dtype=dtype) for dtype in (torch.bfloat16, torch.float32))
            reasons = [subject.declines(Task(recipe, x, expert_tokens(recipe, (256, 256)))) for x in tensors]
            if all(reasons):
                gated[recipe] = reasons[0]
        return gated

    def peak_memory(self) -> int:
        """The most GPU memory that tensors have held since the last time this was asked."""
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak

    def output(self, job: Job, info: BackendInfo) -> tuple[Task, Outcome, About]:
        """For a recording: the input, what the backend made of it, and how."""
        subject, trial = self._prepared(info.spec, info.name, {}), self._trial(job)
        outcome = trial.outcome(subject)
        slim: Iterator[Quantized] = (replace(output, native={}) for output in outcome.outputs)
        about = About(subject.profile(job.recipe).dialect, subject.remarks(job.recipe))
        return replace(trial.task), replace(outcome, outputs=tuple(slim)), about


def _with_remarks(result: Result, group: Sequence[Subject], recipe: Recipe) -> Result:
    remarks = tuple(remark for subject in group for remark in subject.remarks(recipe))
    return replace(result, remarks=remarks) if remarks and result.verdict is not Verdict.SKIPPED else result


def skipped(job: Job, names: Mapping[str, str], reason: str) -> list[Result]:
    groups = (tuple(names[spec] for spec in group) for group in job.groups)
    recipe, case = str(job.recipe), job.source.id
    return [Result(Verdict.SKIPPED, recipe, case, group, job.operation, job.variation, reason) for group in groups]
