"""How the time of `samebits check` grows with its input, on the CPU, for a right kernel and for a wrong one."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ...backends.function import FunctionBackend, FunctionOptions
from ..run.mode import Mode
from ..run.plan import Request, make_plan
from ..run.runner import execute
from ..run.supervisor import InProcess
from .timing import Measurement, wall_seconds

_Kernel = Callable[[Tensor], dict[str, Tensor]]

_RECIPES = ["fp8:block=1x128,pow2=false,element=e4m3"]
_FEW_TENSORS = 100


def measure_scaling(size: int) -> Iterator[Measurement]:
    rows = max(size // 16, 1)
    cases = [Request(_RECIPES, cases=[f"normal/{height}x{size}/bf16/0"]) for height in (rows, 10 * rows)]
    right, wrong = _seconds(_right, cases), _seconds(_wrong, cases)
    yield Measurement(
        f"Check {10 * rows}x{size} on the CPU, valid and wrong everywhere",
        f"{right[1] / right[0]:.1f}x and {wrong[1] / wrong[0]:.1f}x the time of a tenth; "
        f"wrong takes {wrong[1] / right[1]:.1f}x the time of valid",
    )
    with tempfile.TemporaryDirectory() as folder:
        files = [Request(_RECIPES, inputs=[_model(Path(folder), n)]) for n in (_FEW_TENSORS, 10 * _FEW_TENSORS)]
        right, wrong = _seconds(_right, files), _seconds(_wrong, files)
    yield Measurement(
        f"Check a .pt file of {10 * _FEW_TENSORS} tensors on the CPU, valid and wrong everywhere",
        f"{right[1] / right[0]:.1f}x and {wrong[1] / wrong[0]:.1f}x the time of a tenth",
    )


def _seconds(kernel: _Kernel, requests: list[Request]) -> list[float]:
    return wall_seconds(*(partial(_check, kernel, request) for request in requests), repeats=1)


def _check(kernel: _Kernel, request: Request) -> None:
    supervisor = InProcess(device="cpu")
    supervisor.session.add("kernel", FunctionBackend("kernel", kernel, FunctionOptions.read({})))
    plan = make_plan(request, [], False, "thorough", False)
    run = execute(supervisor, ["kernel"], plan, Mode(pairs=False, alone=True), [], "", lambda *_: None)
    if run.verdict != ("valid" if kernel is _right else "wrong"):
        raise RuntimeError(f"the kernel came out {run.verdict}, so its time would mean nothing")


def _model(folder: Path, tensors: int) -> Path:
    path = folder / f"{tensors}.pt"
    generator = torch.Generator().manual_seed(0)
    torch.save({f"layer{number}": torch.randn(16, 256, generator=generator) for number in range(tensors)}, path)
    return path


def _right(x: Tensor) -> dict[str, Tensor]:
    blocks = x.float().reshape(-1, 128)
    scales = blocks.abs().amax(dim=1, keepdim=True).clamp(min=1e-10) / 448
    codes = (blocks / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"codes": codes.view(torch.uint8).reshape(x.shape), "scales": scales.flatten()}


def _wrong(x: Tensor) -> dict[str, Tensor]:
    """No cause fits it, so that diagnosis tries all that it has."""
    output = _right(x)
    return output | {"codes": output["codes"] ^ 0x15}
