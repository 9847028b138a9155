# pyright: reportMissingImports=false
"""FlashInfer's own reference for NVFP4 and MX, which is plain torch and so runs without a GPU.

Importing the package needs CUDA. The reference's modules import each other relatively, so they are loaded under empty
parent packages of another name. All of their arithmetic is the library's.
"""

from typing import Any

import torch

from ..machine.library import Library
from ..native.form import NativeForm
from ..spec import Task
from .base import Adapter, Call


def reference(name: str) -> Any:
    import importlib.util
    import sys
    import types

    parent = "flashinfer_alone.batch_invariant.quantization"
    if parent not in sys.modules:
        package: Any = importlib.util.find_spec("flashinfer")
        parts = parent.split(".")
        for depth in range(1, len(parts) + 1):
            empty = sys.modules[".".join(parts[:depth])] = types.ModuleType(".".join(parts[:depth]))
            empty.__path__ = ["/".join([package.submodule_search_locations[0], *parts[1:depth]])]
    return importlib.import_module(f"{parent}.{name}")


def quantize_nvfp4(x: torch.Tensor, global_scale: torch.Tensor) -> dict[str, torch.Tensor]:
    codes, scales, _ = reference("nvfp4_reference").quantize_reference(x, global_scale)
    return {"codes": codes, "scales": scales}


def quantize_nvfp4_rows(x: torch.Tensor) -> dict[str, torch.Tensor]:
    codes, scales, by_row = reference("nvfp4_reference").quantize_reference(x, 1 / 2688, per_token=True)
    return {"codes": codes, "scales": scales, "tensor_scale": by_row}


def quantize_mx(x: torch.Tensor, format: str) -> dict[str, torch.Tensor]:
    codes, scales, _ = reference("mx_reference").quantize_mx_reference(x, getattr(reference("mx_spec"), format))
    return {"codes": codes, "scales": scales}


class FlashinferRef(Adapter):
    name = "flashinfer_ref"
    device = "cpu"
    library = Library("flashinfer-python", None, "0.7.6", "pip install --no-deps flashinfer-python", newest="0.7.8")
    offered = ("nvfp4:scale=given|row", "mxfp4:rule=rceil", "mxfp8:rule=rceil")
    helpers = (reference,)
    dialects = {
        "nvfp4": {"block-amax": "skips-nan", "scale-order": "b*(G*(1/Q))", "zero-scale-codes": "saturated"},
        "mx": {"block-amax": "skips-nan", "exponent-method": "bits(b*(1/Q))"},
    }
    tried_on = "0.7.8, CPU (torch 2.13 and 2.11)"
    note = "It is the reference of FlashInfer's batch-invariant kernels, loaded without the rest, so it needs no CUDA."

    def load(self) -> None:
        reference("mx_reference")

    def call(self, task: Task) -> Call:
        recipe = task.recipe
        form = NativeForm("low" if recipe.element.bits == 4 else None, "128x4")
        if not recipe.two_level:
            return Call(quantize_mx, {"format": recipe.family.upper()}, form)
        return Call(quantize_nvfp4 if recipe.given else quantize_nvfp4_rows, {}, form)
