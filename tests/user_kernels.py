"""Functions for `file.py:function` backends: correct, malformed, and fatal. All are for the recipe `fp8`."""

import ctypes
import os
import signal
import time
from pathlib import Path

import torch


def correct(x):
    if x.ndim != 2 or x.shape[1] % 128 or not x.numel():
        raise NotImplementedError("takes matrices of whole blocks")
    blocks = x.float().unflatten(1, (-1, 128))
    scales = blocks.abs().amax(dim=2).clamp(min=1e-10) / 448
    return {"codes": (blocks / scales[..., None]).clamp(-448, 448).to(torch.float8_e4m3fn).flatten(1), "scales": scales}


def inverted(x):
    return correct(x) | {"scales": 1 / correct(x)["scales"]}


def wrong_keys(x):
    return {"q": correct(x)["codes"], "scales": correct(x)["scales"]}


def a_long_tuple(x):
    return (*correct(x).values(), x)


def float_codes(x):
    return correct(x) | {"codes": x}


def double_scales(x):
    return correct(x) | {"scales": correct(x)["scales"].double()}


def transposed_scales(x):
    return correct(x) | {"scales": correct(x)["scales"].T}


def declines(x):
    raise NotImplementedError("not today")


def hostile_error(x):
    raise ValueError("[bold red]x[/] <img src=x onerror=alert(1)> ``` \x1b[2J ]]> & | done")


def _on_zeros(disaster):
    def quantize(x):
        if not x.any():
            print("last words")
            disaster()
        return correct(x)

    return quantize


def _hang():
    Path("hanging.pid").write_text(str(os.getpid()))
    time.sleep(600)


def _illegal_access():
    from torch.cuda import jiterator

    kernel = jiterator._create_jit_fn("template <typename T> T stray(T x) { return *(volatile T*)8; }")
    kernel(torch.ones(1, device="cuda"))


segfaults = _on_zeros(lambda: ctypes.string_at(0))
is_killed = _on_zeros(lambda: os.kill(os.getpid(), signal.SIGKILL))
exits = _on_zeros(lambda: os._exit(3))
hangs = _on_zeros(_hang)
runs_out_of_memory = _on_zeros(lambda: bytearray(2**60))
illegal_access = _on_zeros(_illegal_access)


def does_not_compile(x):
    with Path("attempts").open("a") as attempts:
        attempts.write(".")
    raise RuntimeError("Error building extension 'mine'")


def breaks_cuda_when_misaligned(x):
    """What the harness sees after a misaligned access: an exception, and then a GPU that never answers again."""
    if x.data_ptr() % 16:
        torch.cuda.is_initialized = lambda: True
        torch.cuda.synchronize = _misaligned_address
        _misaligned_address()
    return correct(x)


def _misaligned_address():
    raise RuntimeError("CUDA error: misaligned address")
