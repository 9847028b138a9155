"""What goes into a quantizer.

Each input is one field of `Task`, whose metadata says how it travels. Files, workers and users' functions follow that.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .families import is_a_run
from .formats import E4M3, INPUT_DTYPES, raw_bits
from .grid import Blocks, Grid
from .intermediate import Intermediate, transformed
from .recipes import Recipe
from .tensors import HoldsTensors
from .transforms import Transform
from .transforms.hadamard import LONGEST_RUN

EXPERT_ROWS = 128
"""In `fp8-experts`, each expert has a multiple of this many rows."""

# An operand is stored as a tensor, and a setting as JSON. An argument reaches a function that has such a parameter.
_OPERAND = {"operand": True}
_SETTING = {"setting": True}
_ARGUMENT = {"argument": True}
# An output has fields of these names too, so our own files put `given_` before them.
_GIVEN = _OPERAND | _ARGUMENT | {"prefix": "given_"}
_NUMBERS = {float: torch.float64, int: torch.int64}


@dataclass(frozen=True, eq=False)
class Task(HoldsTensors):
    """One tensor to quantize by one recipe."""

    recipe: Recipe = field(metadata=_ARGUMENT)
    x: Tensor = field(metadata=_OPERAND)
    tokens: tuple[int, ...] | None = field(default=None, metadata=_SETTING | _ARGUMENT)
    """For `fp8-experts`: each expert's number of rows."""
    input_scales: Tensor | None = field(default=None, metadata=_OPERAND | _ARGUMENT)
    """For E4M3 input: its float32 1x128 scales."""
    layout: str | None = field(default=None, metadata=_SETTING)
    """The scale layout to write, for backends that offer a choice."""
    alignment: int | None = field(default=None, metadata=_SETTING)
    """The multiple to pad columns to, for backends that offer it."""
    tensor_scale: Tensor | None = field(default=None, metadata=_GIVEN)
    """For `nvfp4:scale=given`: the float32 multiplier that decodes. A scalar, or one for each row or expert."""
    global_scale: Tensor | None = field(default=None, metadata=_GIVEN)
    """Its reciprocal, which encodes."""
    scales: Tensor | None = field(default=None, metadata=_GIVEN)
    """For `scale=given` in FP8 and integers: float32 multipliers that decode, shaped as the output's."""
    zero_points: Tensor | None = field(default=None, metadata=_GIVEN)
    """Beside them under `rule=minmax`."""
    counts: Tensor | None = field(default=None, metadata=_OPERAND | _ARGUMENT)
    """For `experts=masked`: int32, how many of each expert's rows are live."""
    offsets: Tensor | None = field(default=None, metadata=_OPERAND | _ARGUMENT)
    """For `experts=offsets`: int32, the row at which each expert starts, and then the end of the last."""
    weight: Tensor | None = field(default=None, metadata=_OPERAND | _ARGUMENT)
    """For `before=rmsnorm`: one for each column."""
    eps: float | None = field(default=None, metadata=_OPERAND | _ARGUMENT)
    signs: Tensor | None = field(default=None, metadata=_OPERAND | _ARGUMENT)
    """For `before=hadamard`: float32, 1 or -1 for each place in a run."""
    seed: int | None = field(default=None, metadata=_OPERAND | _ARGUMENT)
    """For `rounding=stochastic`."""
    intermediate: Intermediate | None = None
    """The transform's result as some kernel had it. A backend is never given one."""

    @staticmethod
    def of(recipe: Recipe, x: Tensor) -> "Task":
        """With the usual settings, and the operands that a perfect calibration would give."""
        from .operands import with_usual_operands

        return with_usual_operands(Task(recipe, x, expert_tokens(recipe, tuple(x.shape))))

    @staticmethod
    def restore(recipe: Recipe, operands: Mapping[str, Tensor], settings: Mapping[str, Any]) -> "Task":
        """The inverse of `operands` and `settings`. Tensors of other names are passed over."""
        from .operands import with_stored_operands

        x = operands["x"]
        task = Task(recipe, x, expert_tokens(recipe, tuple(x.shape)), operands.get("input_scales"))
        return with_stored_operands(replace(task, **settings), operands)

    def operands(self) -> dict[str, Tensor]:
        """By the names that our own files give them."""
        held = {stored: value for name, stored in OPERANDS.items() if (value := getattr(self, name)) is not None}
        return {
            name: value if isinstance(value, Tensor) else torch.tensor(value, dtype=_NUMBERS[type(value)])
            for name, value in held.items()
        }

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SETTINGS}

    def with_input(self, x: Tensor) -> "Task":
        """The same call on other numbers. They may have another shape, unless the recipe has operands."""
        tokens = self.tokens if x.shape == self.x.shape else expert_tokens(self.recipe, tuple(x.shape))
        return replace(self, x=x, tokens=tokens, input_scales=None, intermediate=None)

    def unsupported(self) -> str | None:
        """Why the recipe is not defined on this input, if it is not."""
        if self.x.dtype not in INPUT_DTYPES.values() and self.input_scales is None:
            return f"takes bf16, fp16 or fp32, not {str(self.x.dtype).removeprefix('torch.')}"
        if self.recipe.by_expert and not _splits_among_experts(self.x.shape):
            return f"{self.recipe.family} takes a matrix whose rows are a multiple of {EXPERT_ROWS}"
        if self.recipe.experts == "masked" and (self.x.ndim != 3 or self.x.shape[1] % self.grid.block_rows):
            return "experts=masked takes [experts, capacity, width], with a capacity of whole blocks"
        if self.recipe.experts == "offsets" and self.x.ndim != 2:
            return "experts=offsets takes a matrix"
        if self.recipe.transform and (not self.x.ndim or self.x.shape[-1] % self.recipe.halves):
            return f"before={self.recipe['before']} takes rows" + (" of even width" if self.x.ndim else "")
        if "signs" in self.recipe.operands:
            length = self.grid.columns if self.recipe.run_axis else self.grid.rows
            if not is_a_run(self.run_length) or length % self.run_length:
                return f"before=hadamard takes whole blocks whose length is a power of two, up to {LONGEST_RUN}"
        return None

    @property
    def transform(self) -> Transform:
        """For code that only fused recipes reach."""
        assert self.recipe.transform
        return self.recipe.transform

    @cached_property
    def grid(self) -> Grid:
        """That of the output."""
        shape = tuple(self.x.shape)
        if shape:
            shape = (*shape[:-1], shape[-1] // self.recipe.halves)
        return Grid.of(self.recipe, shape)

    @property
    def run_length(self) -> int:
        """How many of a block's elements follow each other."""
        return self.grid.block_columns if self.recipe.run_axis else self.grid.block_rows

    @property
    def matrix(self) -> Tensor:
        """`x` with its leading axes folded into rows. A matrix is passed on as it is, strides included."""
        width = self.x.shape[-1] if self.recipe.transform else self.grid.columns
        return self.x if self.x.ndim == 2 else self.x.reshape(self.grid.rows, width)

    @cached_property
    def values(self) -> Tensor:
        """The numbers to quantize. After a transform they are float32."""
        if self.intermediate:
            return self.intermediate.values
        return transformed(self) if self.recipe.transform else self.inputs

    @cached_property
    def inputs(self) -> Tensor:
        """`x` with zeros in its idle rows, or E4M3 input decoded and rounded to bf16."""
        if self.live_rows is not None:
            return torch.where(self.live_rows.view(*self.x.shape[:-1], 1), self.x, 0)
        if self.input_scales is None:
            return self.x
        scales = self.input_scales.repeat_interleave(128, dim=-1)[:, : self.x.shape[-1]]
        return (E4M3.decode(self.x.view(torch.uint8)) * scales).bfloat16()

    @property
    def experts(self) -> int:
        """How many there are. A recipe without experts has one."""
        if self.counts is not None:
            return len(self.counts)
        return 1 if self.offsets is None else len(self.offsets) - 1

    @cached_property
    def expert_of_row(self) -> Tensor:
        rows = torch.arange(self.grid.rows, device=self.x.device)
        if self.offsets is not None:
            return torch.searchsorted(self.offsets[1:-1], rows, right=True)
        return rows // max(self.grid.rows // max(self.experts, 1), 1)

    @cached_property
    def live_rows(self) -> Tensor | None:
        """Which rows hold an expert's tokens. None without experts."""
        if self.counts is not None:
            return (torch.arange(self.x.shape[1], device=self.x.device) < self.counts[:, None]).flatten()
        if self.offsets is not None:
            return torch.arange(self.grid.rows, device=self.x.device) < self.offsets[-1]
        return None

    def live_among(self, count: int) -> Tensor:
        """For so many values that belong to the tensor, its experts or its rows: which have any token under them."""
        rows = self.live_rows
        assert rows is not None
        if count == 1:
            return rows.any()
        if not self._is_by_expert(count):
            return rows
        return rows.new_zeros(count, dtype=torch.int32).index_add_(0, self.expert_of_row, rows.int()) > 0

    def first_of_each_expert(self, by_block: Tensor) -> Tensor:
        """The inverse of `spread`, for a scale that all of an expert's blocks share."""
        if not self.recipe.experts:
            return by_block[:1]
        first_rows = torch.searchsorted(self.expert_of_row, torch.arange(self.experts, device=by_block.device))
        return by_block[first_rows.clamp(max=self.grid.rows - 1) * self.grid.across]

    def _is_by_expert(self, count: int) -> bool:
        return count == self.experts and self.recipe.get("scale") != "row"

    @property
    def scale_shape(self) -> tuple[int, ...]:
        return (self.experts, 1) if self.recipe.blocking.one_scale else self.grid.scale_shape

    def spread(self, values: Tensor) -> Tensor:
        """One value for each block, from one for the tensor, for each expert or for each row."""
        values = values.reshape(-1)
        grid = self.grid
        if len(values) == 1:
            return values.expand(grid.count)
        if self._is_by_expert(len(values)):
            values = values[self.expert_of_row]
        return values[:: grid.block_rows, None].expand(grid.down, grid.across).reshape(-1)

    def per_block(self, scales: Tensor) -> Tensor:
        """One scale, or zero point, for each block, whether or not the blocks share it."""
        return self.spread(scales) if self.recipe.blocking.one_scale else scales.reshape(-1)

    def split(self, tensor: Tensor, fill: int = 0) -> Tensor:
        """One block per row. Where a filling of zeros would widen a block's range, its first element is repeated."""
        blocks = self.grid.split(tensor, fill)
        if self.recipe.has_zero_points and (self.grid.ragged or self.live_rows is not None):
            live = torch.ones_like(tensor, dtype=torch.bool)
            if self.live_rows is not None:
                live &= self.live_rows.view(*tensor.shape[:-1], 1)
            return torch.where(self.grid.split(live), blocks, blocks[:, :1])
        return blocks

    @cached_property
    def blocks(self) -> Blocks:
        grid = self.grid
        recipe = self.recipe
        amax = self.amaxes if recipe.has_amax else torch.zeros((), device=self.x.device)
        short = torch.zeros((grid.count, 1), dtype=torch.bool, device=self.x.device)
        if grid.ragged and recipe.blocking.flat:
            short[-1] = True
        more = {}
        if recipe.two_level and not recipe.has_amax:
            for name in ("tensor_scale", "global_scale"):
                more[name] = self.spread(getattr(self, name) if recipe.given else torch.ones_like(amax))
        elif recipe.given:
            given = (name for name in ("scales", "zero_points") if name in recipe.operands)
            more = {name: self.per_block(getattr(self, name)) for name in given}
        elif recipe.has_amax and recipe.has_zero_points:
            more["least"], more["greatest"] = map(self.spread, self.extremes)
        if self.live_rows is not None:
            more["live"] = self.live_rows[:: grid.block_rows].repeat_interleave(grid.across)
        columns: dict[str, Any] = {name: values[:, None] for name, values in more.items()}
        if recipe.transform:
            columns["input_dtype"] = self.x.dtype
        if self.intermediate and (bounds := self.intermediate.bounds) is not None:
            columns["uncertainty"] = grid.split((bounds[1] - bounds[0]).nan_to_num(0))
        return Blocks(self.split(self.values), self.spread(amax)[:, None], short, **columns)

    @cached_property
    def amax(self) -> Tensor:
        """The exact largest magnitude as a float32 scalar: 0 for an empty tensor, NaN if any value is."""
        if self.x.numel() == 0:
            return torch.zeros((), device=self.x.device)
        stated = self.intermediate and self.intermediate.extremes
        low, high = torch.aminmax(self.values if stated is None else stated)
        return torch.maximum(low.float().abs(), high.float().abs())

    @cached_property
    def amaxes(self) -> Tensor:
        """Those from which the tensor's scales come: `amax`, or one for each row or expert."""
        if self.recipe.is_one_tensor:
            return self.amax
        return torch.maximum(*(each.abs() for each in self.extremes))

    @cached_property
    def extremes(self) -> tuple[Tensor, Tensor]:
        """The least and the greatest value of each row under `scale=row`, or else of each expert. Zeros for none."""
        by_row = self.recipe.get("scale") == "row"
        zeros = torch.zeros(self.grid.rows if by_row else self.experts, device=self.x.device)
        if self.x.numel() == 0:
            return zeros, zeros
        if self.intermediate and self.intermediate.extremes is not None:
            return self.intermediate.extremes[0], self.intermediate.extremes[1]
        low, high = (each.float() for each in torch.aminmax(self.values.reshape(self.grid.rows, -1), dim=1))
        if by_row:
            return low, high
        # Idle rows go to an expert beyond the last.
        owner = self.expert_of_row if self.live_rows is None else self.expert_of_row.where(self.live_rows, len(zeros))
        spare = zeros.new_zeros(len(zeros) + 1)
        least = spare.scatter_reduce(0, owner, low, "amin", include_self=False)
        return least[:-1], spare.scatter_reduce(0, owner, high, "amax", include_self=False)[:-1]


def same_operands(one: Task, other: Task) -> bool:
    """Bit for bit, on whichever devices they are."""
    ours, theirs = one.tensors(), other.tensors()
    if (one.eps, one.seed) != (other.eps, other.seed):
        return False
    if [(each.dtype, each.shape) for each in ours] != [(each.dtype, each.shape) for each in theirs]:
        return False
    return all(torch.equal(raw_bits(a), raw_bits(b).to(a.device)) for a, b in zip(ours, theirs, strict=True))


OPERANDS = {
    each.name: each.metadata.get("prefix", "") + each.name for each in fields(Task) if "operand" in each.metadata
}
"""From each one's attribute to its name in our own files."""
SETTINGS = tuple(each.name for each in fields(Task) if "setting" in each.metadata)
ARGUMENTS = tuple(each.name for each in fields(Task) if "argument" in each.metadata)


def expert_tokens(
    recipe: Recipe, shape: tuple[int, ...], units: tuple[int, ...] | None = None
) -> tuple[int, ...] | None:
    """Rows per expert. Unless `units` gives them, there are three experts and the middle one is empty."""
    if not recipe.by_expert or not _splits_among_experts(shape):
        return None
    total = shape[0] // EXPERT_ROWS
    units = units or (total - total // 2, 0, total // 2)
    return tuple(EXPERT_ROWS * count for count in units)


def _splits_among_experts(shape: Sequence[int]) -> bool:
    return len(shape) == 2 and shape[0] % EXPERT_ROWS == 0
