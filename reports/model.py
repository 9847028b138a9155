"""What a run found, as plain data. Every rendering reads this and nothing else."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum


class Verdict(StrEnum):
    """From best to worst."""

    SKIPPED = "skipped"
    IDENTICAL = "identical"
    VALID = "valid"
    EQUIVALENT = "equivalent"
    DIALECT = "dialect"
    ERROR = "error"
    WRONG = "wrong"

    @property
    def rank(self) -> int:
        return _RANKS[self]


_RANKS = {verdict: rank for rank, verdict in enumerate(Verdict)}

REQUIREMENTS = {"identical": Verdict.VALID, "equivalent": Verdict.EQUIVALENT, "valid": Verdict.DIALECT}
"""The worst verdict that each `--require` lets pass."""


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=lambda verdict: verdict.rank, default=Verdict.SKIPPED)


@dataclass(frozen=True)
class Stage:
    """One field of the staged comparison."""

    field: str
    total: int
    differing: int = 0
    exposed: bool = True
    detail: str = ""
    """The values of a scalar, who hides it, or where the first difference is."""


@dataclass(frozen=True)
class Cause:
    id: str
    verdict: Verdict
    text: str
    backend: str | None = None
    """Who is at fault, for `wrong` and `error`."""
    blocks: int = 0
    first_block: int | None = None
    known: str | None = None
    """The reason given by the known difference that covers it."""


@dataclass(frozen=True)
class Side:
    """One backend's part of an excerpt."""

    backend: str
    scale_bits: str
    scale: float
    amax: float | None
    codes: tuple[str, ...]
    values: tuple[float, ...]
    """What each code stands for or, when decoders are compared, what it was decoded to."""
    scaled: tuple[float, ...]
    """Each input in units of this side's scale."""
    packed: str = ""


@dataclass(frozen=True)
class Excerpt:
    """Up to 16 elements of one block."""

    block: int
    position: str
    size: int
    axis: str
    labels: tuple[str, ...]
    inputs: tuple[float, ...]
    marked: tuple[bool, ...]
    sides: tuple[Side, ...]
    neighbours: tuple[float, ...] = ()
    """The format's values on either side of the first marked element."""


@dataclass(frozen=True)
class Result:
    """The verdict on one backend, or one pair, for one recipe and case."""

    verdict: Verdict
    recipe: str
    case: str
    backends: tuple[str, ...]
    operation: str = "quantize"
    variation: str | None = None
    reason: str = ""
    """Why it was skipped, or the end of an error's output."""
    stages: tuple[Stage, ...] = ()
    causes: tuple[Cause, ...] = ()
    """Worst first."""
    excerpt: Excerpt | None = None
    """The first block that shows the worst cause."""
    heat: tuple[tuple[float, ...], ...] = ()
    """The share of blocks at fault in each cell of a coarse grid over the tensor."""
    note: str = ""
    reproducer: str | None = None
    script: str | None = None
    remarks: tuple[str, ...] = ()
    """What the result rests on that is not the real thing, such as emulation."""

    @property
    def title(self) -> str:
        suffix = self.variation or ("" if self.operation == "quantize" else self.operation)
        return f"{self.case} ({suffix})" if suffix else self.case

    def failing(self, require: str) -> tuple[Cause, ...]:
        return tuple(cause for cause in self.causes if cause.verdict.rank > REQUIREMENTS[require].rank)

    def with_causes(self, causes: Iterable[Cause], otherwise: Verdict) -> "Result":
        ordered = tuple(sorted(causes, key=lambda cause: -cause.verdict.rank))
        return replace(self, causes=ordered, verdict=ordered[0].verdict if ordered else otherwise)


@dataclass(frozen=True)
class BackendInfo:
    name: str
    version: str = ""
    reason: str | None = None
    """Why it cannot run here."""
    install: str = ""
    hardware: str = ""
    """Where it ran: `cpu`, or an architecture such as `sm_90`, which may be an emulated one."""
    spec: str = ""
    """What to type to get it, options included."""


@dataclass(frozen=True)
class Run:
    command: str
    environment: dict[str, str]
    backends: tuple[BackendInfo, ...]
    results: tuple[Result, ...]
    seed: int = 0
    require: str = "identical"
    excuses_known: bool = False
    """Whether a known difference is an expected failure."""
    problems: tuple[str, ...] = ()
    """What fails the run besides its results: a required backend that is absent, a stale known difference."""
    notes: tuple[str, ...] = ()
    shard: str | None = None
    plan: str = ""
    """A digest of the work that the whole run consists of, which its shards share."""
    interrupted: bool = False

    @property
    def verdict(self) -> Verdict:
        return worst(result.verdict for result in self.results)

    def status(self, result: Result) -> str:
        """`passed`, `skipped`, `known` or `failed`."""
        failing = result.failing(self.require)
        if not failing:
            return "skipped" if result.verdict is Verdict.SKIPPED else "passed"
        return "known" if self.excuses_known and all(cause.known for cause in failing) else "failed"

    @property
    def exit_code(self) -> int:
        if self.interrupted:
            return 130
        if self.problems or any(self.status(result) == "failed" for result in self.results):
            return 1
        return 2 if self.verdict is Verdict.SKIPPED else 0

    def label(self, backend: str) -> str:
        """The backend's name and version."""
        version = next((info.version for info in self.backends if info.name == backend), "")
        return f"{backend} {version}".strip()
