"""A GEMM's reproducer: its operands in canonical form, under the header that a quantizer's has.

For the expert E it holds `E.a.codes`, `E.a.scales` and so on, and `E.bias`. Beside them, `call.NAME` holds each
argument as the kernel got it, which the standalone script loads.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from ...backends.errors import UsageError
from ...backends.gemm.product import Factor, Product
from ...backends.gemm.task import BOTH, GemmPart, GemmTask, Operand
from ...cases.files import open_safetensors, reading
from ...cases.gemm.case import GemmCase
from ...cases.source import Source
from ...reports import json_report
from .files import write_file
from .reproducer import FORMAT, Header
from .tensors import storable

_FIELDS = ("codes", "scales", "zero_points", "tensor_scale")
_KEY = "samebits-gemm"


@dataclass(frozen=True)
class GemmReproducer(Source[Product, GemmTask]):
    path: Path
    header: Header

    @staticmethod
    def read(path: Path) -> "GemmReproducer | None":
        """None for a file of another kind."""
        with reading(path), open_safetensors(path) as file:
            text = (file.metadata() or {}).get(_KEY)
            if text is None:
                return None
            document = json.loads(text)
            json_report.check_format(document, FORMAT, path, "reproducer")
            return GemmReproducer(path, json_report.rebuild(Header, document))

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def reach(self) -> str:
        return GemmCase.parse(self.header.found_in).reach

    def task(self, recipe: Product, device: str) -> GemmTask:
        with reading(self.path), open_safetensors(self.path) as file:
            tensors = {name: file.get_tensor(name).to(device) for name in file.keys() if name[0].isdigit()}  # noqa: SIM118
        settings = self.header.settings
        parts = tuple(
            GemmPart(
                self._operand(recipe.a, f"{expert}.a", tensors),
                self._operand(recipe.b, f"{expert}.b", tensors),
                tensors.get(f"{expert}.bias"),
            )
            for expert in range(max(sum(name.endswith(".b.codes") for name in tensors), 1))
        )
        return GemmTask(recipe, parts, int(settings.get("idle_rows", 0)), bool(settings.get("from_x")))

    def _operand(self, factor: Factor, prefix: str, tensors: Mapping[str, Tensor]) -> Operand:
        codes, scales, zero_points, tensor_scale = (tensors.get(f"{prefix}.{field}") for field in _FIELDS)
        if codes is None or scales is None or codes.ndim != 2 or scales.shape != factor.scale_shape(*codes.shape):
            raise UsageError(f"{self.path}: is damaged, since its tensors {prefix}.* are no operand of {factor}")
        return Operand(factor, codes, scales, zero_points, tensor_scale)


def write_gemm(path: Path, header: Header, task: GemmTask, more: Mapping[str, Tensor]) -> None:
    """`header.settings` is filled in here."""
    tensors = dict(more)
    for expert, part in enumerate(task.parts):
        held = {f"{which}.{field}": getattr(part.operand(which), field) for which in BOTH for field in _FIELDS}
        tensors |= {
            f"{expert}.{name}": each
            for name, each in (held | {"bias": part.bias}).items()
            if isinstance(each, torch.Tensor)
        }
    settings = {"idle_rows": task.idle_rows, "from_x": task.from_x}
    document = {"format": FORMAT} | json_report.plain(header) | {"settings": settings}
    write_file(path, save(storable(tensors), {_KEY: json.dumps(document)}))
