"""Options that several commands share, in groups."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_type_hints

from typer import Argument, Option

from ...backends.errors import UsageError, choose
from ..subjects.worker import TIMEOUT

if TYPE_CHECKING:
    from ..run.plan import Request
    from ..run.supervisor import Supervisor

BACKEND_HELP = "A name, file.py:function or a recording's folder; options follow commas, as in k.py:f,packed=low."
BackendArgument = Annotated[str, Argument(help=BACKEND_HELP, show_default=False)]
Recipes = Annotated[
    list[str] | None,
    Option("--recipe", metavar="RECIPE", help="Such as nvfp4:rule=mse, or all. Repeatable.", show_default=False),
]
Allow = Annotated[
    list[str] | None,
    Option(
        "--allow",
        metavar="CAUSES",
        help="Accept these causes, such as tie-rule. Any other still fails.",
        show_default=False,
    ),
]
JsonFile = Annotated[Path | None, Option("--json", metavar="FILE", help="Write the results as JSON.")]


def normalise(token: str) -> str:
    return token.lower().replace("_", "-")


def _option(panel: str, name: str, metavar: str | None, text: str, **more: Any) -> Any:
    return Option(name, metavar=metavar, help=text, rich_help_panel=panel, **more)


_inputs, _reports, _running = (functools.partial(_option, panel) for panel in ("Inputs", "Reports", "Running"))
Shard = Annotated[str | None, _running("--shard", "I/N", "Do the I-th of N parts; samebits merge joins them.")]
Seed = Annotated[int, _inputs("--seed", "N", "The seed of the first case.", min=0, max=2**62)]
_SUITES = (
    "quick, thorough, models, classic, mxfp8-layouts, blockwise-8bit, fp8-maps, experts, huge, "
    "exhaustive-bf16 or exhaustive-fp16"
)


@dataclass(frozen=True)
class Inputs:
    recipe: Recipes = None
    suite: Annotated[list[str] | None, _inputs("--suite", "NAME", f"{_SUITES}. Repeatable.")] = None
    cases: Annotated[list[str] | None, _inputs("--cases", "LIST", "Families or case ids, separated by commas.")] = None
    seed: Seed = 0
    input: Annotated[
        list[Path] | None, _inputs("--input", "FILE", "Real tensors: .safetensors, .npy, .pt or a model's folder.")
    ] = None
    tensors: Annotated[list[str] | None, _inputs("--tensors", "GLOB", "Only the tensors with such names.")] = None
    exhaustive: Annotated[
        bool, _inputs("--exhaustive", None, "Try every finite pair of block amax and element, in bf16 and fp16.")
    ] = False

    def request(self) -> "Request":
        from ..run.plan import Request

        suites = list(self.suite or ())
        if self.exhaustive:
            suites += ["exhaustive-bf16", "exhaustive-fp16"]
        return Request(self.recipe or (), suites, self.cases or (), self.seed, self.input or (), self.tensors or ())


@dataclass(frozen=True)
class Reports:
    json: Annotated[Path | None, _reports("--json", "FILE", "Write JSON, compressed if the name ends in .gz.")] = None
    html: Annotated[Path | None, _reports("--html", "FILE", "Write one self-contained page.")] = None
    junit: Annotated[Path | None, _reports("--junit", "FILE", "Write JUnit XML.")] = None
    markdown: Annotated[Path | None, _reports("--markdown", "FILE", "Write Markdown for a job summary.")] = None
    verbose: Annotated[
        bool, _reports("--verbose", None, "Show every finding with its block, and all that was tested or skipped.")
    ] = False


@dataclass(frozen=True)
class Process:
    device: Annotated[str | None, _running("--device", "cpu|cuda", "By default, the GPU where there is one.")] = None
    timeout: Annotated[float, _running("--timeout", "SECONDS", "When one call counts as hung.", min=0.01)] = TIMEOUT
    in_process: Annotated[bool, _running("--in-process", None, "Use no worker, so that a debugger works.")] = False
    emulate: Annotated[str | None, _running("--emulate", "blackwell", "Run sm_100a kernels on a Hopper GPU.")] = None

    def supervisor(self, of_gemms: bool = False) -> "Supervisor":
        from ..run.supervisor import supervise

        device = chosen_device(self.device)
        return supervise(device, self.in_process, self.timeout, emulate=self.emulate, of_gemms=of_gemms)


def chosen_device(typed: str | None) -> str | None:
    """Counting GPUs does not start CUDA, which would keep an audit from forking its workers."""
    import torch

    from ...backends.machine.hardware import missing_gpu

    device = typed and choose(typed, ("cpu", "cuda"), "device")
    if device == "cuda" and not torch.cuda.device_count() and (reason := missing_gpu()):
        raise UsageError(f"--device cuda {reason}")
    return device


@dataclass(frozen=True)
class Findings:
    out: Annotated[Path, _reports("--out", "FOLDER", "Where reproducers go.")] = Path("samebits-out")
    shrink: Annotated[bool, _reports("--shrink/--no-shrink", None, "Save minimal reproducers.")] = True
    known: Annotated[list[Path] | None, _reports("--known", "FILE", "More known differences, in TOML.")] = None
    allow: Allow = None
    shipped: Annotated[bool, _reports("--shipped/--no-shipped", None, "Use the shipped known differences.")] = True
    shard: Shard = None


def grouped(command: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a command take a group above as one parameter. Typer sees the group's fields as options."""
    parameters = []
    groups = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if not dataclasses.is_dataclass(parameter.annotation):
            parameters.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))
            continue
        groups[name] = parameter.annotation
        hints = get_type_hints(parameter.annotation, include_extras=True)
        parameters += [
            inspect.Parameter(f.name, inspect.Parameter.KEYWORD_ONLY, default=f.default, annotation=hints[f.name])
            for f in dataclasses.fields(parameter.annotation)
        ]

    @functools.wraps(command)
    def wrapper(**given: Any) -> Any:
        for name, group in groups.items():
            given[name] = group(**{f.name: given.pop(f.name) for f in dataclasses.fields(group)})
        return command(**given)

    vars(wrapper)["__signature__"] = inspect.Signature(parameters)
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
