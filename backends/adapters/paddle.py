# pyright: reportMissingImports=false, reportAttributeAccessIssue=false, reportArgumentType=false
# pyright: reportGeneralTypeIssues=false
"""Paddle's fused transpose, split and quantize. Written against the source, not yet run."""

import inspect
from typing import Any

import torch

from ..base import needs
from ..machine.hardware import ADA
from ..machine.library import Availability, Library
from ..spec import Task
from .base import Adapter, Call


def quantize(
    x: torch.Tensor, tokens: tuple[int, ...], pow2: bool, input_scales: torch.Tensor | None = None
) -> dict[str, list[torch.Tensor]]:
    import paddle
    from paddle.incubate.nn.functional import fused_transpose_split_quant

    def lend(tensor: torch.Tensor) -> Any:
        if tensor.element_size() == 1:
            return paddle.from_dlpack(tensor.view(torch.uint8)).view(paddle.float8_e4m3fn)
        return paddle.from_dlpack(tensor)

    codes, scales = fused_transpose_split_quant(
        x=lend(x),
        input_scales=None if input_scales is None else lend(input_scales),
        tokens_per_expert=list(tokens),
        pow_2_scales=pow2,
    )
    return {
        "codes": [torch.from_dlpack(part.view(paddle.uint8)) for part in codes],
        "scales": [torch.from_dlpack(part) for part in scales],
    }


class Paddle(Adapter):
    name = "paddle"
    device = "cuda"
    capability = ADA
    library = Library(
        "paddlepaddle-gpu",
        "paddle.incubate.nn.functional",
        "3.3",
        "install paddlepaddle-gpu 3.3 from Paddle's own package index, as its installation guide describes",
    )
    offered = ("fp8-experts:pow2=false|true",)
    note = "The call is checked against the wrapper in the 3.3.1 CPU wheel."

    def availability(self) -> Availability:
        found = super().availability()
        if found.reason is None:
            from paddle.incubate.nn import functional

            wrapper = getattr(functional, "fused_transpose_split_quant", None)
            if wrapper is None or "input_scales" not in inspect.signature(wrapper).parameters:
                reason = f"paddle {found.version} is too old: its fused_transpose_split_quant takes no input_scales"
                return Availability(found.version, reason, self.library.install)
        return found

    def limits(self, task: Task) -> str | None:
        return needs(task, dtypes=(torch.bfloat16, torch.float8_e4m3fn), empty=True)

    def operands(self, task: Task) -> dict[str, torch.Tensor]:
        return task.operands()

    def call(self, task: Task) -> Call:
        return Call(quantize, {"tokens": task.tokens, "pow2": task.recipe.pow2})
