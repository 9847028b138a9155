"""Builds blackwell_kernel.cu for sm_100a at the first call, and launches it. Nothing here knows of emulation."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch


@cache
def build(*flags):
    source = Path(__file__).with_suffix(".cu")
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/kernel.so"
        target = "-gencode=arch=compute_100a,code=sm_100a"
        subprocess.run(["nvcc", target, "-shared", "-Xcompiler=-fPIC", *flags, source, "-o", library], check=True)
        return ctypes.CDLL(library)


def quantize(x, flags=()):
    if x.dtype != torch.bfloat16 or x.numel() == 0 or x.shape[-1] % 32:
        raise NotImplementedError("takes whole blocks of bf16")
    x = x.contiguous()
    codes = x.new_empty(x.numel() // 2, dtype=torch.uint8)
    scales = x.new_empty(x.numel() // 32, dtype=torch.uint8)
    pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (x, codes, scales)]
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    if error := build(*flags).launch(*pointers, ctypes.c_long(len(scales)), stream):
        raise torch.cuda.CudaError(error)
    return {"codes": codes, "scales": scales}


def swapped(x):
    return quantize(x, flags=("-DSWAPPED",))
