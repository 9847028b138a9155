"""The model that was quantized, and where in it each of a checkpoint's weights came from."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ...backends.errors import UsageError
from ...reports.model import Verdict
from .checkpoint import Checkpoint
from .flaws import Flaw
from .folder import Folder, Module
from .names import common_name, last_word, layer_and_kind, parent_of, split_expert
from .stored import FLOATS, Sheet, Stored
from .weights import Weight

_SIZES = ("hidden_size", "num_hidden_layers", "intermediate_size", "num_attention_heads", "n_embd", "n_layer")
_HALVES = ("gate_proj", "up_proj")
_FUSED = "gate_up_proj"
_SAMPLED_MODULES = 64


@dataclass(frozen=True)
class Source:
    """A matrix that consists of rows of the original's."""

    bands: tuple[tuple[Sheet, range], ...]
    dtype: torch.dtype
    """That in which the producer had it."""

    def read(self, rows: range) -> Tensor:
        pieces = []
        first = 0
        for sheet, band in self.bands:
            if wanted := band[max(rows.start - first, 0) : max(rows.stop - first, 0)]:
                pieces.append(sheet.read(wanted))
            first += len(band)
        return (torch.cat(pieces) if len(pieces) > 1 else pieces[0]).to(self.dtype)


class Original:
    def __init__(self, path: Path, checkpoint: Checkpoint) -> None:
        self.folder = Folder(path)
        self.checkpoint = checkpoint
        self._modules = {common_name(name): module for name, module in self.folder.modules.items()}
        self._refuse_another_model()

    def module(self, name: str) -> Module | None:
        name = common_name(name)
        if name == "lm_head" and name not in self._modules:
            name = "embed_tokens"
        return self._modules.get(name)

    def sources(self, weight: Weight, name: str | None = None) -> list[Source]:
        """The likeliest first. Shapes do not always say how experts are stacked. `name` stands for the module's."""
        found = self._bands(name or weight.module, weight)
        return [Source(bands, self._dtype_of(bands[0][0].stored)) for bands in found]

    def why_no_source(self, weight: Weight) -> Flaw:
        stored = self._weight(weight.module)
        if stored is None:
            return Flaw("no-original", "the original has no such weight, so it was only judged alone", Verdict.WARNING)
        text = f"its weight is {list(weight.shape)}, and the original's is {list(stored.shape)}"
        if stored.shape[::-1] == weight.shape:
            return Flaw("transposed-codes", text)
        return Flaw("wrong-shape", text)

    def left_out(self) -> Iterator[tuple[str, Flaw]]:
        """The original's modules that the checkpoint lacks, in a layer that it has. Each comes with its name."""
        ours = {common_name(name) for name in self.checkpoint.modules}
        layers, kinds = map(set, zip(*map(layer_and_kind, ours), strict=True))
        for name, module in self._modules.items():
            layer, kind = layer_and_kind(name)
            if name in ours or not layer or layer not in layers or "weight" not in module.tensors:
                continue
            if kind in kinds:
                yield module.name, Flaw("missing-tensor", "the original has it, and the checkpoint does not")
            elif "experts" not in name:  # Experts may be stacked on one side and apart on the other.
                text = "the original has it, and no layer of the checkpoint does"
                yield module.name, Flaw("missing-tensor", text, Verdict.WARNING)

    def _weight(self, name: str) -> Stored | None:
        module = self.module(name)
        stored = module and module.tensors.get("weight")
        return stored if stored and stored.dtype in FLOATS else None

    def _dtype_of(self, stored: Stored) -> torch.dtype:
        return self.checkpoint.folder.dtype or stored.read_as

    def _bands(self, name: str, weight: Weight) -> Iterator[tuple[tuple[Sheet, range], ...]]:
        rows, columns = weight.shape
        whole = range(rows)
        yield from (((sheet, whole),) for sheet in self._sheets(name, rows, columns, weight.expert))
        if weight.expert is not None:
            experts, number, part = parent_of(name), weight.expert, last_word(name)
        elif found := split_expert(name):
            experts, number, part = found
        else:
            return
        experts = common_name(experts).replace("experts.experts", "experts")
        part = common_name(part)
        yield from (((sheet, whole),) for sheet in self._expert(experts, number, part, rows, columns))
        if part in _HALVES:
            half = _HALVES.index(part)
            for sheet in self._expert(experts, number, _FUSED, 2 * rows, columns):
                yield ((sheet, range(half * rows, (half + 1) * rows)),)
                yield ((sheet, range(half, 2 * rows, 2)),)
        elif part == _FUSED:
            halves = (self._expert(experts, number, each, rows // 2, columns) for each in _HALVES)
            yield from (tuple((sheet, range(rows // 2)) for sheet in pair) for pair in zip(*halves, strict=False))

    def _expert(self, experts: str, number: int, part: str, rows: int, columns: int) -> Iterator[Sheet]:
        yield from self._sheets(f"{experts}.{number}.{part}", rows, columns, None)
        yield from self._sheets(f"{experts}.{part}", rows, columns, number)

    def _sheets(self, name: str, rows: int, columns: int, expert: int | None) -> Iterator[Sheet]:
        stored = self._weight(name)
        if stored is None or len(stored.shape) < 2:
            return
        if expert is not None:
            if len(stored.shape) == 3 and expert < stored.shape[0]:
                ways = ((False, (rows, columns)), (True, (columns, rows)))
                yield from (
                    Sheet(stored, rows, columns, expert, way) for way, sides in ways if stored.shape[1:] == sides
                )
            return
        if self.folder.stores_weights_turned and stored.shape == (columns, rows):
            yield Sheet(stored, rows, columns, turned=True)
        if stored.count == rows * columns and (stored.shape[0] == rows or stored.shape[-1] == columns):
            yield Sheet(stored, rows, columns)

    def _refuse_another_model(self) -> None:
        path = self.folder.path
        ours = self.checkpoint.folder
        if packed := next((module for module in self._modules.values() if module.is_quantized), None):
            raise UsageError(f"{path}: {packed.name} is quantized; --original takes the model before quantization")
        kinds = [str(folder.setting("model_type") or "") for folder in (self.folder, ours)]
        differing = [] if max(kinds, key=len).startswith(min(kinds, key=len)) else ["model_type"]
        differing += [key for key in _SIZES if len({str(self.folder.setting(key)), str(ours.setting(key)), "None"}) > 2]
        if differing:
            key = differing[0]
            fact = f"its {key} is {self.folder.setting(key)}, and the checkpoint's is {ours.setting(key)}"
            raise UsageError(f"{path}: the original has another architecture: {fact}")
        quantized = [module for module in ours.modules.values() if module.is_quantized]
        readings = map(self.checkpoint.read, quantized[:: len(quantized) // _SAMPLED_MODULES + 1])
        weights = [reading.weights[0] for reading in readings if reading.weights]
        lost = [weight for weight in weights if not self.sources(weight)]
        if 2 * len(lost) > len(weights):
            fact = f"it has no {lost[0].shape[0]}x{lost[0].shape[1]} weight for {lost[0].module}, nor for most others"
            raise UsageError(f"{path}: the original has another architecture: {fact}")
