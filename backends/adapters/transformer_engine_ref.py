# pyright: reportMissingImports=false
"""Transformer Engine's own NVFP4 reference, which is plain torch and so runs without a GPU.

Importing the package loads CUDA libraries. The reference's source file is therefore run on its own, with empty
stand-ins for its base classes and for an enum. All of its arithmetic is the library's.
"""

import builtins
import enum
import sys
from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from ..base import needs
from ..machine.library import Library
from ..native.form import NativeForm
from ..spec import Task
from .base import Adapter, Call
from .transformer_engine import NVFP4_DIALECT, nvfp4_options


def quantize(x: torch.Tensor, by_column: bool, reference: Any = None, **options: Any) -> dict[str, torch.Tensor]:
    if reference is None:
        from transformer_engine.pytorch.custom_recipes import reference_nvfp4 as reference

    element = reference.reference_utils.Fp4Formats.E2M1
    out = reference.NVFP4QuantizerRef(element, columnwise=by_column, **options).quantize(x)
    if by_column:
        return {"codes": out.data_t, "scales": out.scale_t, "amax": out.global_amax_col}
    return {"codes": out.data, "scales": out.scale, "amax": out.global_amax_row}


class _Quantizer:
    def __init__(self, rowwise: bool, columnwise: bool) -> None:
        self.rowwise_usage = rowwise
        self.columnwise_usage = columnwise


class _DType(enum.Enum):
    kFloat8E4M3 = enum.auto()
    kFloat8UE5M3 = enum.auto()

    @staticmethod
    def cast(dtype: "_DType") -> "_DType":
        return dtype


def _run_file(path: Path, stand_ins: SimpleNamespace) -> ModuleType:
    def import_or_stand_in(name: str, *arguments: Any, **keywords: Any) -> Any:
        return stand_ins if name.startswith("transformer_engine") else __import__(name, *arguments, **keywords)

    module = sys.modules[f"{__name__}_{path.stem}"] = ModuleType(f"{__name__}_{path.stem}")
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": import_or_stand_in}
    exec(compile(path.read_text(encoding="utf-8"), path, "exec"), vars(module))
    return module


@cache
def _reference_module() -> ModuleType:
    package = find_spec("transformer_engine")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("no package named transformer_engine")
    folder = Path(package.origin).parent / "pytorch" / "custom_recipes"
    stand_ins = SimpleNamespace(gemm=SimpleNamespace(MMParams=object, GEMMType=SimpleNamespace(FPROP=None)))
    vars(stand_ins).update(DType=_DType, Quantizer=_Quantizer, QuantizedTensorStorage=object)
    stand_ins.reference_utils = _run_file(folder / "reference_utils.py", stand_ins)
    return _run_file(folder / "reference_nvfp4.py", stand_ins)


class TransformerEngineRef(Adapter):
    name = "transformer_engine_ref"
    device = "any"
    library = Library("transformer-engine", None, "2.21", "pip install transformer-engine", newest="2.21.0")
    offered = (
        "nvfp4:rule=static6|mse|mae,block=1x16|16x16,bound=448|256",
        "nvfp4:block=16x1,before=none|hadamard",
        "nvfp4:scale=row",
    )
    dialects = {
        "nvfp4": NVFP4_DIALECT | {"negative-zero": "dropped-if-exact", "nan-code": "0"},
        "nvfp4 four-over-six": {"scale-order": "(b/Q)*G"},
        "hadamard": {"placement": "T((x@H)/sqrt(n))"},
    }
    tried_on = "2.21.0, CPU (torch 2.13) and Hopper (torch 2.11)"
    note = "Its source file is run with stand-ins for its base classes, so it needs no CUDA."

    def load(self) -> None:
        _reference_module()

    def limits(self, task: Task) -> str | None:
        return needs(task, rows=2 if task.recipe["block"] == "16x1" else 1, columns=2)

    def call(self, task: Task) -> Call:
        recipe = task.recipe
        by_column = recipe["block"] == "16x1"
        options = nvfp4_options(recipe) | {"by_column": by_column, "quant_tile_shape": tuple(sorted(recipe.block))}
        if recipe.transform:
            options["with_rht"] = True
        form = NativeForm("low", repeated_rows=recipe["block"] == "16x16", oversized=True, transposed=by_column)
        return Call(quantize, options, form)

    def bare_call(self, task: Task) -> Mapping[str, Any]:
        return quantize(**self.operands(task), reference=_reference_module(), **self.call(task).arguments)
