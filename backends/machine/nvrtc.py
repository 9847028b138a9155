# pyright: reportMissingImports=false, reportAttributeAccessIssue=false
"""Compiles our .cu files at first use, keeps the results on disk, and launches them on the current stream.

NVRTC comes with torch's CUDA builds, so users need no nvcc.
"""

import contextlib
import ctypes
import hashlib
import tempfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ..errors import one_line
from .cache import cache_folder
from .hardware import ADA, capability, missing_gpu, target
from .library import Availability, Library

_HEADERS = Path(__file__).parent
_LIBRARY = Library("cuda-bindings", "cuda.bindings.nvrtc", "12.8", "pip install cuda-bindings nvidia-cuda-nvrtc")
_PROBE = Path(__file__).parents[1] / "native" / "unpack_nibbles.cu"

_private_cache: Path | None = None

DTYPE_MACROS = {torch.bfloat16: "BF16", torch.float16: "FP16", torch.float32: "FP32", torch.float8_e4m3fn: "E4M3"}


@cache
def availability() -> Availability:
    """Found out by building and loading one small kernel, since NVRTC may be older than the GPU."""
    found = _LIBRARY.availability(missing_gpu(ADA))
    if found.reason is None:
        try:
            kernel(_PROBE).load(torch.cuda.current_device())
        except Exception as error:
            reason = f"NVRTC gives no kernel for this GPU ({one_line(error)})"
            return Availability(found.version, reason, "install a torch that was built for a newer CUDA")
    return found


def keep_in(folder: Path) -> None:
    """From now on, compiled kernels are cached there and not with the others."""
    global _private_cache
    _private_cache = folder


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is contiguous and starts on a 16-byte boundary, as our kernels need."""
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0


def accelerates(tensor: torch.Tensor) -> bool:
    """Whether a fused kernel can stand in for the readable torch code on this tensor."""
    return tensor.is_cuda and tensor.numel() > 0 and is_dense(tensor) and availability().reason is None


def compile_source(source: Path, macros: Mapping[str, object], architecture: str) -> bytes:
    """Machine code for an architecture such as `sm_90` or `sm_100a`. Needs no GPU."""
    from cuda.bindings import nvrtc

    # Contraction into fused multiply-adds would change bits.
    options = [f"--gpu-architecture={architecture}", "--fmad=false", "--std=c++17"]
    folders = dict.fromkeys((_HEADERS, source.parent))
    options += [f"--include-path={folder}" for folder in folders]
    options += [f"-D{name}={int(value) if isinstance(value, bool) else value}" for name, value in macros.items()]
    texts = [path.read_bytes() for path in (source, *sorted(h for folder in folders for h in folder.glob("*.cuh")))]
    key = hashlib.sha256(repr((texts, options, nvrtc.nvrtcVersion())).encode()).hexdigest()[:32]
    cached = (_private_cache or cache_folder()) / f"{source.stem}-{key}.cubin"
    with contextlib.suppress(OSError):
        return cached.read_bytes()

    program = checked(nvrtc.nvrtcCreateProgram(texts[0], source.name.encode(), 0, [], []))
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])[0]:
            log = bytes(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"{source.name} does not compile for {architecture}: {log.decode().rstrip(chr(0))}")
        code = bytes(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, code))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    with contextlib.suppress(OSError):  # A cache that cannot be written only costs time.
        cached.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=cached.parent, delete=False) as draft:
            draft.write(code)
        Path(draft.name).replace(cached)
    return code


class Kernel:
    """The function that has its file's name. Python ints arrive as int64, floats as float, tensors as pointers.

    A kernel `under_test` is a backend's, and follows emulation. The harness's own are always built for the real GPU.
    """

    def __init__(self, source: Path, under_test: bool, macros: Mapping[str, object]) -> None:
        self.source = source
        self.macros = macros
        self._under_test = under_test
        self._functions: dict[int, Any] = {}

    def launch(self, blocks: int, threads: int, *arguments: torch.Tensor | int | float | None) -> None:
        device = torch.cuda.current_device()
        function = self._functions.get(device) or self.load(device)
        types = _c_types(*map(type, arguments))
        values = tuple([value.data_ptr() if isinstance(value, torch.Tensor) else value or 0 for value in arguments])
        stream = torch._C._cuda_getCurrentRawStream(device)  # As Triton does: the public way costs more than a launch.
        checked(self._launch(function, blocks, 1, 1, threads, 1, 1, 0, stream, (values, types), 0))

    def load(self, device: int) -> Any:
        from cuda.bindings import driver

        major, minor = (target() if self._under_test else capability()) or ADA
        architecture = f"sm_{major}{minor}a" if major >= 10 else f"sm_{major}{minor}"
        code = compile_source(self.source, self.macros, architecture)
        torch.cuda.current_stream(device).query()  # Makes torch's context current on this thread.
        module = checked(driver.cuModuleLoadData(code))
        self._launch = driver.cuLaunchKernel
        self._functions[device] = checked(driver.cuModuleGetFunction(module, self.source.stem.encode()))
        return self._functions[device]


@cache
def kernel(source: Path, under_test: bool = False, **macros: object) -> Kernel:
    return Kernel(source, under_test, macros)


@cache
def _c_types(*types: type) -> tuple[type, ...]:
    return tuple({int: ctypes.c_int64, float: ctypes.c_float}.get(kind, ctypes.c_void_p) for kind in types)


def checked(returned: tuple[Any, ...]) -> Any:
    """The value that a call of cuda.bindings returned, if it succeeded."""
    if returned[0]:
        raise RuntimeError(f"CUDA error: {returned[0].name}")
    return returned[-1]
