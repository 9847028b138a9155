# pyright: reportMissingImports=false
"""Times the harness itself. Work that a command would do in its worker is done in one here too."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from ...backends import reference, registry
from ...backends.machine.hardware import best_device
from ...backends.spec import Recipe
from ...cases.case import Case
from ...cases.suites import SUITES
from ..judge import judge
from ..judge.blocks import judge_blocks
from ..judge.evidence import Evidence
from ..run.steps import check_for
from ..run.supervisor import InProcess, Supervisor, supervise
from ..trials.inquiries import peak_memory
from ..trials.jobs import Job, Step
from .fused import measure_fused
from .gemm import measure_gemms
from .scaling import measure_scaling
from .timing import Measurement, wall_seconds

_STATIC6 = Recipe.parse("nvfp4")
# Each recipe is timed in turn with the plain one of its kind.
_JUDGED = {
    "nvfp4": ("nvfp4:rule=mse", "nvfp4:scale=given", "nvfp4:scale=row", "nvfp4:scale=given,experts=masked"),
    "mxfp8": ("mxfp8:experts=offsets",),
    "fp8": (
        "fp8:block=row",
        "fp8:scale=given",
        "fp8:experts=masked",
        "int8",
        "int8:rule=minmax",
        "int4:rule=minmax,block=1x128",
    ),
    "fp8:block=128x1": ("fp8:block=column", "nvfp4:block=16x1", "mxfp8:block=32x1"),
    "codebook": (),
}
_JUDGED_ON_CPU = (
    "nvfp4",
    "nvfp4:rule=mse",
    "mxfp4",
    "mxfp8",
    "fp8",
    "int8",
    "int4:rule=minmax,block=1x128",
    "codebook",
)
_FAST_PAIR = ("inhouse_cuda", "inhouse_triton")


def measure(size: int) -> Iterator[Measurement]:
    if _runs("fouroversix_torch"):
        yield _reference_on_cpu(size // 2)
    yield from measure_judge_on_cpu()
    yield from measure_scaling(size)
    yield from measure_fused()
    yield from measure_gemms()
    if best_device() == "cpu":
        yield Measurement("The rest", "needs a GPU")
        return
    yield from measure_judge(size)
    with supervise() as supervisor:
        if _runs("fouroversix_triton"):
            yield _classic(supervisor)
        if all(map(_runs, _FAST_PAIR)):
            yield from (_throughput(supervisor, Recipe.parse(text), size) for text in ("nvfp4", "mxfp8", "fp8"))
    if _runs("inhouse_cuda"):
        yield from (_sweep(Recipe.parse(text)) for text in ("mxfp4", "fp8", "codebook", "nvfp4"))


def _runs(name: str) -> bool:
    return registry.load(name).availability().reason is None


def _run(supervisor: Supervisor, recipe: Recipe, cases: Sequence[Case], group: tuple[str, ...]) -> None:
    steps = (Step(check_for(cases[0], len(group)), group),)
    for (result,) in supervisor.run_all([Job(recipe, case, steps) for case in cases]):
        if result.causes or result.reason:
            raise RuntimeError(f"{result.case} came out {result.verdict}, so its time would mean nothing")


def _reference_on_cpu(size: int) -> Measurement:
    task = Case("normal", (size, size), "bf16", 0).task(_STATIC6, "cpu")
    peer = registry.load("fouroversix_torch")
    ours, theirs = wall_seconds(lambda: reference.quantize(replace(task), {}), partial(peer.bare_call, task))
    work = f"Reference NVFP4 on the CPU, {size}x{size}, {torch.get_num_threads()} threads"
    return Measurement(work, f"{ours * 1e3:.0f} ms, {theirs / ours:.2f}x the speed of fouroversix_torch")


def measure_judge_on_cpu() -> Iterator[Measurement]:
    for recipe in map(Recipe.parse, _JUDGED_ON_CPU):
        task = Case("normal", (2048, 2048), "bf16", 0).task(recipe, "cpu")
        output = reference.quantize(task, {})
        judging, quantizing = wall_seconds(
            lambda task=task, output=output: judge(replace(task), output),
            lambda task=task: reference.quantize(replace(task), {}),
        )
        yield Measurement(f"Judge on the CPU, {recipe}", f"{judging / quantizing:.2f}x the reference's time")


def measure_judge(size: int) -> Iterator[Measurement]:
    for plain, others in _JUDGED.items():
        recipes = [Recipe.parse(text) for text in (plain, *others)]
        times = wall_seconds(*(_judging(recipe, size) for recipe in recipes), repeats=15)
        for recipe, seconds in zip(recipes, times, strict=True):
            beside = "" if recipe is recipes[0] else f", {seconds / times[0]:.2f}x the time of {plain}"
            yield Measurement(f"Judge, {recipe}", f"{size * size / seconds / 1e9:.1f} G elements/s{beside}")


def _judging(recipe: Recipe, size: int) -> Callable[[], object]:
    task = Case("normal", (size, size), "bf16", 0).task(recipe, "cuda")
    output = reference.quantize(task, {})
    return lambda: judge_blocks(Evidence.of(replace(task), output)).any().item()


def _classic(supervisor: Supervisor) -> Measurement:
    """The bare loop is the one written by hand: quantize twice, unswizzle, and compare each field."""
    import fouroversix
    from fouroversix.quantize import from_blocked

    backends = (fouroversix.QuantizeBackend.pytorch, fouroversix.QuantizeBackend.triton)
    configs = [fouroversix.QuantizationConfig(name, scale_rule=fouroversix.ScaleRule.static_6) for name in backends]

    def bare_loop() -> None:
        for seed in range(10):
            torch.manual_seed(seed)
            x = torch.randn(1024, 1024, dtype=torch.bfloat16, device="cuda")
            a, b = (fouroversix.quantize_to_fp4(x, config) for config in configs)
            a_scales, b_scales = (from_blocked(out.scale_factors.bfloat16(), (1024, 64)) for out in (a, b))
            assert torch.allclose(a.amax, b.amax) and torch.allclose(a_scales, b_scales)
            assert torch.allclose(a.values, b.values)

    cases = SUITES["classic"].cases(_STATIC6, 0, True)
    suite = partial(_run, supervisor, _STATIC6, cases, ("fouroversix_torch", "fouroversix_triton"))
    ours, bare = wall_seconds(suite, bare_loop, repeats=15)
    return Measurement("The classic suite, warm", f"{ours * 1e3:.1f} ms, {ours / bare:.2f}x the bare loop's time")


def _throughput(supervisor: Supervisor, recipe: Recipe, size: int) -> Measurement:
    cases = [Case("normal", (size, size), "bf16", seed) for seed in range(500)]
    works = [partial(_run, supervisor, recipe, part, _FAST_PAIR) for part in (cases[:50], cases)]
    seconds = wall_seconds(*works)
    peaks = []
    for run in works:
        supervisor.call(peak_memory)
        run()
        peaks.append(supervisor.call(peak_memory))
    work = f"Generate, quantize twice and compare, {len(cases)} cases of {size}x{size}, {recipe}"
    scaling = f"{seconds[1] / seconds[0]:.1f}x the time of a tenth of them, {peaks[1] / peaks[0]:.2f}x the memory"
    return Measurement(work, f"{len(cases) * size * size / seconds[1] / 1e9:.0f} G elements/s; {scaling}")


def _sweep(recipe: Recipe) -> Measurement:
    cases = SUITES["exhaustive-bf16"].cases(recipe, 0, True)
    with InProcess() as supervisor:
        torch.cuda.empty_cache()
        supervisor.call(peak_memory)
        (seconds,) = wall_seconds(partial(_run, supervisor, recipe, cases, ("inhouse_cuda",)), repeats=1)
        peak = supervisor.call(peak_memory)
    work = f"Exhaustive bf16 sweep of inhouse_cuda, judged, {recipe}"
    return Measurement(work, f"{seconds:.2f} s, {peak / 2**30:.1f} GiB")
