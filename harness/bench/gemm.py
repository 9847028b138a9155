"""How long the default check of one GEMM takes."""

import time
from collections.abc import Iterator

import torch
from torch import Tensor

from ...backends.gemm.function import FunctionGemm
from ...backends.machine.hardware import has_gpu
from ...reports.model import Run
from ..gemm.session import GemmSession
from ..run.gemm_plan import GemmRequest, make_gemm_plan
from ..run.mode import Mode
from ..run.runner import execute
from ..run.supervisor import InProcess
from .timing import Measurement

_BLOCKS = GemmRequest("fp8:block=1x128", "fp8:block=128x128")
_ON_A_GPU = (GemmRequest("fp8:block=row", "fp8:block=row"), GemmRequest("bf16", "int4:rule=minmax,block=1x128"))


def measure_gemms() -> Iterator[Measurement]:
    yield _measured("a torch function", "function", _BLOCKS, "cpu")
    if has_gpu():
        yield _measured("a torch function", "function", _BLOCKS, "cuda")
        yield from (_measured("torch's kernel", "torch", request, "cuda") for request in _ON_A_GPU)


def _measured(what: str, spec: str, request: GemmRequest, device: str) -> Measurement:
    if device == "cuda":
        _check(spec, request, device)  # So that nothing is compiled or loaded in the run that counts.
    start = time.perf_counter()
    run = _check(spec, request, device)
    seconds = time.perf_counter() - start
    if run.interrupted:
        raise KeyboardInterrupt
    if run.exit_code:
        raise RuntimeError(f"{what} did not pass, so its time would mean nothing")
    where = "the GPU" if device == "cuda" else "the CPU"
    outputs = sum(result.judged or 0 for result in run.results)
    return Measurement(
        f"Check {what} for {request.a} @ {request.b} on {where}",
        f"{seconds:.1f} s for {len(run.results)} checks and {outputs / 1e6:.0f} million outputs",
    )


def _check(spec: str, request: GemmRequest, device: str) -> Run:
    supervisor = InProcess(device, GemmSession)
    supervisor.session.add("function", FunctionGemm("function", _dequantizing, {}))
    plan = make_gemm_plan(request, [], device == "cuda", is_a_survey=False)
    if spec == "torch":  # Its int4 kernel breaks the process on a misaligned view.
        plan.items = [item for item in plan.items if item.variation != "misaligned"]
    return execute(supervisor, [spec], plan, Mode(False, True, "valid"), [], "", lambda *_: None)


def _dequantizing(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor) -> Tensor:
    depth = a.shape[1]
    left = a.float() * a_scales.repeat_interleave(128, 1)[:, :depth]
    right = b.float() * b_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(b), :depth]
    return (left @ right.T).to(torch.bfloat16)
