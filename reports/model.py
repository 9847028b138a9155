"""What a run found, as plain data. Every rendering reads this and nothing else."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property


class _Ranked(StrEnum):
    @cached_property
    def rank(self) -> int:
        return list(type(self)).index(self)


class Verdict(_Ranked):
    """From best to worst."""

    SKIPPED = "skipped"
    IDENTICAL = "identical"
    VALID = "valid"
    EQUIVALENT = "equivalent"
    DIALECT = "dialect"
    WARNING = "warning"
    """Only in an audit."""
    ERROR = "error"
    WRONG = "wrong"


REQUIREMENTS = {"identical": Verdict.VALID, "equivalent": Verdict.EQUIVALENT, "valid": Verdict.DIALECT}
"""The worst verdict that each `--require` lets pass."""


class Reach(_Ranked):
    """How unusual the data is."""

    ORDINARY = "ordinary"
    """Normal or heavy-tailed data, or the user's own tensors."""
    EDGE = "edge"
    """Values that models do hold: zero blocks, ties, tiny blocks, views, streams."""
    EXTREME = "extreme"
    """Near the ends of the dtype, or not finite."""


class Skip(StrEnum):
    """Why there is no verdict."""

    DECLINED = "declined"
    INAPPLICABLE = "inapplicable"
    """The recipe is not defined on the input, or this machine cannot run it."""
    UNREADABLE = "unreadable"
    NEEDS_GPU = "needs-gpu"
    """The kernel may be sound, and cannot be run without one."""
    NOT_RUN = "not-run"
    """A default run had no time for it."""
    MOOT = "moot"
    """Another check has found the backend wrong on this input."""


def family_of(recipe: str) -> str:
    """A GEMM's recipe has two sides, and so has its family."""
    return " @ ".join(side.partition(":")[0] for side in recipe.split(" @ "))


def is_case_id(text: str) -> bool:
    """The id of a stored tensor holds its file's name, and so a dot."""
    return re.fullmatch(r"[a-z-]+/[\dx]+/\w+/\d+(/[\w=+]+)*", text) is not None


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
class Errors:
    """How far a GEMM's result is from float64's, each as a share of that one's norm. Inf stands for NaN too."""

    in_its_case: float
    on_normal_data: float | None = None
    """At the same shape."""
    of_rounding: float | None = None
    """What the output's dtype alone costs on that data."""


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
    reach: Reach | None = None
    harm: float | None = None
    """The error that it adds in its blocks, as a share of correct quantization's. Inf for NaN, Inf or no output."""
    shows: dict[str, str] = field(default_factory=dict)
    """By backend, what tells this cause from others of its id: a knob's value, or an exception."""
    undeclared: tuple[str, ...] = ()
    """The backends whose value is neither the reference's nor the one that their adapter declares."""
    errors: Errors | None = None
    """For a GEMM, whose `harm` is what it adds to the error on normal data, and whose `blocks` are outputs."""


@dataclass(frozen=True)
class Loss:
    """The blocks of ordinary data that a backend's floor ruins. They are valid, and no evidence for a pass."""

    backend: str
    blocks: int
    amax: float
    """The largest that any of them has."""
    harm: float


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
    zero_point: int | float | None = None
    tensor_scale: float | None = None
    """NVFP4's second level as it decodes, where that does not simply follow from amax."""
    inferred: bool = False
    """Whether the backend gave only values, from which the scale and the codes were worked out."""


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


class Closeness(_Ranked):
    """How a checkpoint's weight stands to its original, from nearest to furthest."""

    UNCHANGED = "unchanged"
    """This and the next are for tensors that are not quantized."""
    CHANGED = "changed"
    IDENTICAL = "identical"
    VALID = "valid"
    NEAREST = "nearest"
    NARROW = "16-bit"
    CLOSE = "close"
    SMOOTHED = "smoothed"
    ROTATED = "rotated"
    FAR = "far"
    DAMAGED = "damaged"


@dataclass(frozen=True)
class ModuleFacts:
    """What an audit's result says of its module."""

    layer: str
    kind: str
    scheme: str = ""
    """Empty where it is not quantized."""
    step: Closeness | None = None
    """This and the rest need the original."""
    error: float | None = None
    """The norm of the difference, over the original's."""
    detail: str = ""
    ratio: float | None = None
    """The error over that of rounding to nearest."""
    is_stored: bool = True
    """False for a module that is missing, and for a setting."""


SETTINGS = "config.json: "
METADATA = "metadata: "
_OF_A_SETTING = re.compile(rf"[\w/]+\.(json|txt|model): |{METADATA}")


def is_a_setting(name: str) -> bool:
    """Whether an audit's result is that of a file's setting, and not of a module."""
    return bool(_OF_A_SETTING.match(name))


"""In an audit, the results for the settings of a config, or of a GGUF file, have names that start so."""


@dataclass(frozen=True)
class Audit:
    folder: str
    format: str
    digest: str
    """Tells this checkpoint and its original from others, wherever they lie."""
    original: str | None = None
    strict: bool = False
    contents: str | None = None
    """In an audit of some modules, a digest of every byte of both models."""
    modules: int = 0
    """How many the checkpoint has. Older files do not say."""
    base_model: str | None = None
    """The hub name that its model card gives, where there is no original."""
    unknown_conversion: str | None = None
    """Its architecture in GGUF, where the original was left aside since it is not known how that is converted."""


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
    """The worst verdict first, and then the most harm."""
    excerpt: Excerpt | None = None
    """The first block that shows the worst cause."""
    heat: tuple[tuple[float, ...], ...] = ()
    """The share of blocks at fault in each cell of a coarse grid over the tensor."""
    note: str = ""
    reproducer: str | None = None
    script: str | None = None
    remarks: tuple[str, ...] = ()
    """What the result rests on that is not the real thing, such as emulation."""
    reach: Reach | None = None
    """That of its input."""
    skip: Skip | None = None
    blocks: int = 0
    judged: int | None = None
    """How many of the blocks were held to a rule, or found equal. In ordinary data, blocks of zeros do not count."""
    allowed: dict[str, int] = field(default_factory=dict)
    """By allowance, the blocks that passed only through it."""
    replay_with: tuple[str, ...] = ()
    """The backends to name when the reproducer is replayed, if that runs the user's code."""
    elements: int = 0
    """How many were judged behind a transform, or rounded at random."""
    choices: int = 0
    """For how many of those its bounds left a choice of codes."""
    module: ModuleFacts | None = None
    """In an audit, where `case` is a module's name."""
    losses: tuple[Loss, ...] = ()
    drawn: int | None = None
    """Under stochastic rounding, how many of the `elements` were put to the tests of noise."""
    model_shape: tuple[int, ...] = ()
    """For a case as models have it: its rows, its columns and its experts."""
    input_options: tuple[str, ...] = ()
    """Those that choose a user's own tensor on the command line."""
    arithmetic: dict[str, str] = field(default_factory=dict)
    """For a GEMM: what probes have found of each step in which valid ones differ."""

    @property
    def is_of_a_gemm(self) -> bool:
        return self.operation == "gemm"

    @property
    def is_evidence(self) -> bool:
        """Whether it shows anything of its backends. Older files do not say how much was judged."""
        return self.verdict not in (Verdict.SKIPPED, Verdict.ERROR) and self.judged != 0

    @property
    def family(self) -> str | None:
        """That of its case. None for a tensor from a file."""
        return self.case.partition("/")[0] if is_case_id(self.case) else None

    @property
    def title(self) -> str:
        suffix = self.variation or ("" if self.operation in ("quantize", "gemm") else self.operation)
        return f"{self.case} ({suffix})" if suffix else self.case

    def with_causes(self, causes: Iterable[Cause], otherwise: Verdict) -> "Result":
        ordered = tuple(sorted(causes, key=lambda cause: (-cause.verdict.rank, -(cause.harm or 0.0))))
        return replace(self, causes=ordered, verdict=ordered[0].verdict if ordered else otherwise)


MADE_UP = "<object "
"""The start of the spec of an object that an assertion was handed, and that no command could import."""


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
    newer_than: str = ""
    """The newest release that samebits was tried with, if this one is newer."""

    @property
    def can_be_typed(self) -> bool:
        """Whether a command can name it."""
        return not self.spec.startswith(MADE_UP)

    @property
    def decoder(self) -> str | None:
        """The name of the function that was declared as its decoder."""
        declared = re.search(r",dequantize=(\w+)", self.spec)
        return declared[1] if declared else None

    @property
    def is_users_own(self) -> bool:
        """Whether it is a function, an object or a file of output, and not a library."""
        target = self.spec.partition(",")[0]
        return ":" in target or target.endswith(".safetensors") or not self.can_be_typed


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
    allow: tuple[str, ...] = ()
    """The causes that the user accepts."""
    required: tuple[str, ...] = ()
    """The backends that must have been tested."""
    wanted: dict[str, list[str]] = field(default_factory=dict)
    """The recipes that each `--recipe` stands for. One of each list must have been tested."""
    untested: tuple[str, ...] = ()
    """What should have been tested and was not."""
    judged_nothing: bool = False
    bad_input: tuple[str, ...] = ()
    """The files and tensors that could not be read."""
    audit: Audit | None = None
    is_an_empty_shard: bool = False
    """There were more shards than work. The merge says whether enough was judged."""

    @cached_property
    def verdict(self) -> Verdict:
        return worst(result.verdict for result in self.results)

    @property
    def is_of_gemms(self) -> bool:
        return bool(self.results) and self.results[0].is_of_a_gemm

    def status_of(self, cause: Cause) -> str:
        """`passed`, `allowed`, `known` or `failed`."""
        if cause.verdict.rank <= REQUIREMENTS[self.require].rank:
            return "passed"
        if cause.id in self.allow:
            return "allowed"
        if cause.verdict is Verdict.WARNING and not (self.audit and self.audit.strict):
            return "passed"
        return "known" if self.excuses_known and cause.known else "failed"

    def failing_causes(self) -> list[tuple[Cause, Result]]:
        """Each sighting of a cause that fails the run."""
        return [
            (cause, result) for result in self.results for cause in result.causes if self.status_of(cause) == "failed"
        ]

    def status(self, result: Result) -> str:
        """`skipped`, or the worst status among its causes."""
        if not result.causes:
            return "skipped" if result.verdict is Verdict.SKIPPED else "passed"
        return max(map(self.status_of, result.causes), key=("passed", "allowed", "known", "failed").index)

    def deciding_cause(self, result: Result) -> Cause:
        """The worst of those that give the result its status. A graver one may be known or allowed."""
        status = self.status(result)
        return next(cause for cause in result.causes if self.status_of(cause) == status)

    @cached_property
    def outcome(self) -> str:
        if self.interrupted:
            return "interrupted"
        if any(self.status(result) == "failed" for result in self.results):
            return "failed"
        if self.bad_input:
            return "bad input"
        if self.problems:
            return "failed"
        if self.is_an_empty_shard:
            return "passed"
        if self.verdict is Verdict.SKIPPED:
            return "nothing was compared"
        if self.judged_nothing:
            return "nothing was judged"
        return "failed" if self.untested else "passed"

    @property
    def exit_code(self) -> int:
        return {"passed": 0, "failed": 1, "interrupted": 130}.get(self.outcome, 2)

    def info(self, backend: str) -> BackendInfo:
        return next((info for info in self.backends if info.name == backend), BackendInfo(backend, spec=backend))

    def label(self, backend: str) -> str:
        """The backend's name and version."""
        return f"{backend} {self.info(backend).version}".strip()
