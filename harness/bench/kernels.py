"""Times every backend's own call, with its output in its native, packed form."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from ...backends import registry
from ...backends.machine.hardware import best_device
from ...backends.spec import Recipe
from ...cases.case import Case
from ...reports.model import Verdict
from ..subjects.caller import Caller
from ..subjects.subject import Subject
from ..trials.compare import Compare
from ..trials.trial import Trial
from .timing import call_seconds

RECIPES = (
    "nvfp4:rule=static6,block=1x16",
    "nvfp4:rule=mse,block=1x16",
    *(f"fp8:block={block},pow2=false,element=e4m3" for block in ("1x128", "128x128", "128x1")),
    "nvfp4:rule=static6,block=1x16,scale=given",
    "fp8:block=row,pow2=false,element=e4m3",
    "int8",
    "mxfp4:rule=rceil",
    "mxfp8:rule=rceil,element=e4m3",
    "codebook:map=dynamic,block=2048,nested=false",
    "codebook:map=nf4,block=64,nested=false",
)


@dataclass(frozen=True)
class Timing:
    recipe: str
    backend: str
    bits: str
    """The verdict against the reference. A backend that fails is not timed."""
    microseconds: float = 0.0
    of_copy: float = 0.0
    """The bytes that must be read and written, per second, as a share of a plain copy's."""
    ratio: float = 1.0
    """Its time over that of the recipe's first backend."""


def usual_size() -> int:
    return 8192 if best_device() == "cuda" else 1024


def measure(
    recipes: Sequence[Recipe], shape: tuple[int, int], advance: Callable[[int, int, str], None]
) -> Iterator[Timing]:
    device = best_device()
    names = dict.fromkeys(["inhouse_cuda", "inhouse_triton", *registry.backend_names()])
    backends = [backend for backend in map(registry.load, names) if backend.device in ("any", device)]
    reference = Subject(Caller(registry.load("reference")), "reference", device)
    source = torch.ones(shape, dtype=torch.bfloat16, device=device)
    copy = call_seconds(partial(torch.empty_like(source).copy_, source), device)
    yield Timing("", "copy", "", copy * 1e6, 1.0)

    for done, recipe in enumerate(recipes):
        case = Case("normal", shape, "bf16", 0, layout="128x4" if recipe.two_level else None)
        trial = Trial(case.task(recipe, device), case)
        first = None
        scale_bytes = trial.task.grid.count * (1 if recipe.scale_format else 4)
        moved = source.nbytes + source.numel() * (0.5 if recipe.element.bits == 4 else 1) + scale_bytes
        for backend in backends:
            if backend.name == "reference" or not backend.offers(recipe) or backend.availability().reason:
                continue
            advance(done, len(recipes), f"{recipe} {backend.name}")
            verdict = Compare().run(trial, [reference, Subject(Caller(backend), backend.name, device)]).verdict
            if verdict is Verdict.ERROR:
                yield Timing(str(recipe), backend.name, verdict)
            elif verdict is not Verdict.SKIPPED:
                seconds = call_seconds(partial(backend.bare_call, replace(trial.task)), device)
                first = first or seconds
                of_copy = moved / seconds / (2 * source.nbytes / copy)
                yield Timing(str(recipe), backend.name, verdict, seconds * 1e6, of_copy, seconds / first)
