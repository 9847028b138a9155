"""What an exception means, where its type does not say.

torch, Triton and the compilers raise a plain RuntimeError or AssertionError for a missing GPU, a full memory and a
failed build alike, and libraries wrap those in their own errors. Only the text tells them apart, so it is read here.
"""

import re
import traceback
from pathlib import Path

import torch

# What NVRTC, Triton, torch's extensions, FlashInfer's JIT and our own launcher say.
_BUILD_FAILURE = re.compile(
    r"NVRTC_ERROR_COMPILATION|NVRTC Error|CompilationError|PTXASError|Error building extension|Ninja build failed"
    r"|does not compile for"
)
_NO_GPU = re.compile(r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs")
_TORCH_LACKS_IT = re.compile(r"\" not implemented for '|Could not run '\w+::|Cannot copy out of meta tensor")
_NAMES_A_GPU = re.compile(r"cuda|\bgpu|without triton", re.IGNORECASE)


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


def triton_lacks_a_driver(error: BaseException) -> bool:
    return "0 active drivers" in str(error)


def asks_for_a_gpu(error: BaseException) -> bool:
    """Torch or Triton has found none, or the wrapper has a check of its own, such as `assert x.is_cuda`."""
    last = last_frame(error)
    is_in_torch_cuda = Path(last.filename).parent == Path(torch.cuda.__file__).parent
    if is_in_torch_cuda or _NO_GPU.search(str(error)) or triton_lacks_a_driver(error):
        return True
    is_a_check = re.search(r"\b(assert|raise)\b", last.line or "") and not isinstance(error, NotImplementedError)
    return bool(is_a_check and _NAMES_A_GPU.search(f"{error} {last.line}"))


def is_a_failed_build(error: BaseException) -> bool:
    return _BUILD_FAILURE.search(f"{type(error).__name__} {error}") is not None


def is_a_failed_allocation(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or "allocate" in str(error)
