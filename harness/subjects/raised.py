"""What an exception means, where its type does not say.

torch, Triton and the compilers raise a plain RuntimeError or AssertionError for a missing GPU, a full memory and a
failed build alike, and libraries wrap those in their own errors. Only the text tells them apart, so it is read here.
"""

import os
import re
import traceback
from collections.abc import Callable
from pathlib import Path

import torch

from ...backends.errors import one_line
from ...backends.machine.hardware import has_gpu
from .interpreter import NotInterpreted
from .outcome import BrokenContext, Failure, Outcome

# What NVRTC, Triton, torch's extensions, FlashInfer's JIT and our own launcher say.
_BUILD_FAILURE = re.compile(
    r"NVRTC_ERROR_COMPILATION|NVRTC Error|CompilationError|PTXASError|Error building extension|Ninja build failed"
    r"|does not compile for"
)
_NO_GPU = re.compile(r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs")
_TORCH_LACKS_IT = re.compile(r"\" not implemented for '|Could not run '\w+::|Cannot copy out of meta tensor")
_NAMES_A_GPU = re.compile(r"cuda|\bgpu|without triton", re.IGNORECASE)
_OUR_CALLERS = ("/harness/subjects/calls.py", "/backends/function.py", "/harness/gemm/")


def outcome_of(error: BaseException, may_refuse: Callable[[BaseException], bool], hint: str) -> Outcome:
    """For a call that has raised. `hint` goes under the frames of a failure."""
    if isinstance(error, NotInterpreted):
        return Outcome(refusal=f"needs a GPU, since {error}", needs_gpu=True)
    wait_for_the_gpu()
    if not has_gpu() and _asks_for_a_gpu(error):
        may_interpret = _triton_lacks_a_driver(error) and "TRITON_INTERPRET" not in os.environ
        way_out = "; a Triton kernel may run without one under TRITON_INTERPRET=1" if may_interpret else ""
        return Outcome(refusal=f"needs a GPU, and raises {_with_its_line(error)}{way_out}", needs_gpu=True)
    if is_a_refusal(error):
        return Outcome(refusal=str(error).strip().partition("\n")[0] or "declines this input")
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return Outcome(failure=Failure("out-of-memory", one_line(error)))
    if may_refuse(error):
        return Outcome(refusal=f"refuses with {_with_its_line(error)}")
    detail = "\n".join(filter(None, [*_last_frames(error), hint]))
    return Outcome(failure=Failure("exception", f"it raised {one_line(error)}", detail, is_a_failed_build(error)))


def wait_for_the_gpu() -> None:
    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError as lasting:
            raise BrokenContext(one_line(lasting)) from lasting


def _with_its_line(error: BaseException) -> str:
    """A bare assertion says nothing else."""
    return one_line(error) if str(error) else f"{one_line(error)} at {last_frame(error).line}"


def _last_frames(error: BaseException) -> list[str]:
    frames = traceback.extract_tb(error.__traceback__)[-2:]
    theirs = (frame for frame in frames if not any(place in frame.filename for place in _OUR_CALLERS))
    return [f"  at {frame.filename}:{frame.lineno}: {frame.line}" for frame in theirs]


def last_frame(error: BaseException) -> traceback.FrameSummary:
    return traceback.extract_tb(error.__traceback__)[-1]


def is_a_refusal(error: BaseException) -> bool:
    """A NotImplementedError declines the input, unless torch raised it for an operation that it lacks.

    Torch's C++ leaves no frame, so the last line is then a call and no `raise`. Without a source, torch's words tell.
    """
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    if not isinstance(error, NotImplementedError) or package in ("torch", "triton"):
        return False
    if line := last_frame(error).line:
        return re.search(r"(^|[:;])\s*raise\b", line) is not None
    return _TORCH_LACKS_IT.search(str(error)) is None


def _triton_lacks_a_driver(error: BaseException) -> bool:
    return "0 active drivers" in str(error)


def _asks_for_a_gpu(error: BaseException) -> bool:
    """Torch or Triton has found none, or the wrapper has a check of its own, such as `assert x.is_cuda`."""
    last = last_frame(error)
    is_in_torch_cuda = Path(last.filename).parent == Path(torch.cuda.__file__).parent
    if is_in_torch_cuda or _NO_GPU.search(str(error)) or _triton_lacks_a_driver(error):
        return True
    is_a_check = re.search(r"\b(assert|raise)\b", last.line or "") and not isinstance(error, NotImplementedError)
    return bool(is_a_check and _NAMES_A_GPU.search(f"{error} {last.line}"))


def is_a_failed_build(error: BaseException) -> bool:
    return _BUILD_FAILURE.search(f"{type(error).__name__} {error}") is not None


def is_a_failed_allocation(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or "allocate" in str(error)
