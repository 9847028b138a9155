"""GGUF says of each tensor how it is quantized, so it has no exclusions, and nothing in it is fused for a server."""

import math
from collections.abc import Iterator

from ....backends.errors import UsageError
from ..files.folder import StoredModule
from ..files.tensors import FLOATS, StoredMatrix
from ..flaws import Flaw, Unreadable
from ..formats.base import Reader
from ..weight import Slot, Weight, WeightFormat
from .blocks import BLOCK_TYPES
from .model import GgufModel
from .refusals import refusals
from .weight import GgufFormat, GgufWeight


class GgufReader(Reader):
    name = "GGUF"
    is_served_fused = False

    def __init__(self, model: GgufModel) -> None:
        super().__init__(model, model.config)
        self._model = model
        for module in model.modules.values():
            for role, stored in module.tensors.items():
                if role != "ids" and stored.dtype not in FLOATS and stored.dtype not in BLOCK_TYPES:
                    fact = f"{stored.name} has the type {stored.dtype}, which the gguf package does not decode"
                    raise UsageError(f"{stored.path}: {fact}")

    def format_of(self, module: StoredModule) -> WeightFormat | None:
        weight = module.tensors.get("weight")
        if weight is None or weight.dtype not in BLOCK_TYPES:
            return None
        blocks = Slot("weight", (weight.dtype,))
        kind = BLOCK_TYPES[weight.dtype]
        return GgufFormat(
            kind.recipe, blocks, blocks, extras=("scale",), follows_a_rule=False, signed_scales=True, type=kind
        )

    def weights(self, module: StoredModule, format: WeightFormat) -> list[Weight]:
        stored = module.tensors["weight"]
        if not stored.count:
            raise Unreadable(Flaw("wrong-shape", f"weight has the shape {list(stored.shape)}"))
        kind = BLOCK_TYPES[stored.dtype]
        is_a_stack = len(stored.shape) == 3
        experts, columns = stored.shape[0] if is_a_stack else 1, stored.shape[-1]
        rows = stored.count // experts // columns
        return [
            GgufWeight(
                module.name,
                format,
                format.storage,
                (rows, columns),
                blocks := StoredMatrix(stored, rows, stored.size // experts // rows, index),
                blocks,
                index if is_a_stack else None,
                type=kind,
                is_weighed=bool(kind.lattice)
                or any(key.startswith("quantize.imatrix") for key in self._model.metadata),
                factor=factor,
            )
            for index, factor in enumerate(_factors(module, experts))
        ]

    def flaws(self) -> Iterator[tuple[str, Flaw]]:
        return refusals(self._model)


def _factors(module: StoredModule, experts: int) -> list[float]:
    stored = module.tensors.get("scale")
    if stored is None:
        return [1.0] * experts
    if stored.count not in (1, experts) or stored.dtype not in FLOATS:
        raise Unreadable(Flaw("wrong-shape", f"scale is {list(stored.shape)} in {stored.dtype}, and not one float"))
    factors = stored.read().float().expand(experts).tolist()
    if (unusable := next((each for each in factors if not 0 < each < math.inf), None)) is not None:
        raise Unreadable(Flaw("unusable-global-scale", f"scale is {unusable:.4g}"))
    return factors
