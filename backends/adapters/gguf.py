# pyright: reportMissingImports=false
"""llama.cpp's Python package, which converts checkpoints to GGUF."""

import torch

from ..machine.library import Library
from ..native.form import NativeForm
from ..spec import Task
from .base import Adapter, Call


def quantize(x: torch.Tensor) -> dict[str, torch.Tensor]:
    import gguf
    import numpy as np

    with np.errstate(all="ignore"):
        stored = gguf.quants.quantize(x.float().numpy(), gguf.GGMLQuantizationType.MXFP4)
    blocks = torch.from_numpy(stored).unflatten(1, (-1, 17))  # A scale, and then 16 bytes of codes.
    return {"codes": blocks[..., 1:], "scales": blocks[..., 0]}


class Gguf(Adapter):
    name = "gguf"
    device = "cpu"
    library = Library("gguf", "gguf", "0.19", "pip install gguf", newest="0.19.0")
    offered = ("mxfp4",)
    dialects = {
        "mx": {
            "exponent-method": "log2",
            "exponent-underflow": "wrap",
            "rounding": "ties-toward-zero",
            "saturation": "fp32-max",
            "negative-zero": "dropped",
        }
    }
    tried_on = "0.19.0, CPU"

    def call(self, task: Task) -> Call:
        return Call(quantize, {}, NativeForm("gguf"))
