# pyright: reportMissingImports=false, reportMissingModuleSource=false
"""MLX's floating-point modes, on its CPU device."""

from typing import Any

import torch

from ..base import needs
from ..machine.library import Library
from ..native.form import NativeForm
from ..spec import Task
from .base import Adapter, Call


def quantize(x: torch.Tensor, mode: str, with_amax: bool) -> dict[str, Any]:
    import mlx.core as mx
    import numpy as np

    with mx.stream(mx.cpu):
        # NumPy has no bf16, so the values cross as float32, which holds them exactly.
        array = mx.array(x.float().numpy()).astype(getattr(mx, str(x.dtype).removeprefix("torch.")))
        options: dict[str, Any] = {"global_scale": mx.abs(array).max().astype(mx.float32)} if with_amax else {}
        tensors = (*mx.quantize(array, mode=mode, **options), *options.values())
        names = ("codes", "scales", "amax")
        return {name: torch.from_numpy(np.array(each)) for name, each in zip(names, tensors, strict=False)}


class Mlx(Adapter):
    name = "mlx"
    device = "cpu"
    library = Library("mlx", "mlx.core", "0.32", "pip install 'mlx[cpu]'", newest="0.32.5")
    offered = ("nvfp4:scale=dynamic|none", "mxfp4:rule=rceil", "mxfp8:rule=rceil")
    dialects = {
        "nvfp4": {
            "tensor-guard": "none",
            "scale-type": "T(b/Q)",
            "element-order": "T(x/s)*G",
            "negative-zero": "dropped-if-exact",
            "non-finite": "arithmetic",
        },
        "mx": {"exponent-method": "bits(b/Q)", "scale-type": "T(b/Q)"},
        "mx 4-bit": {"negative-zero": "dropped-if-exact"},
    }
    tried_on = "0.32.5, CPU"
    note = "Its own default is `scale=none`. For `scale=dynamic` it is given the amax, which it calls `global_scale`."

    def limits(self, task: Task) -> str | None:
        return needs(task, columns=32)

    def call(self, task: Task) -> Call:
        recipe = task.recipe
        return Call(quantize, {"mode": recipe.family, "with_amax": recipe.has_amax}, NativeForm("int32"))
