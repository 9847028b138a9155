"""A quantized matrix in a checkpoint, and how some of its rows become the canonical form."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ...backends import reference
from ...backends.native.bits import as_bytes
from ...backends.native.layouts import WholeFields
from ...backends.native.misreadings import misreadings
from ...backends.native.scale_storage import ROW_MAJOR, Frame
from ...backends.native.storage import Storage, half_range
from ...backends.spec import Quantized, Recipe, Task
from ...backends.spec.grid import Grid, ceil_div
from ...reports.model import Excerpt
from ..mismatch.excerpt import excerpt
from .files.tensors import FLOATS, Stored, StoredMatrix, runs_of
from .flaws import Flaw

RUN = 16
_PART = 2**19
_FEWEST_ROWS = 32
CANONICAL = Storage()


class Slot(NamedTuple):
    role: str
    dtypes: tuple[str, ...]


@dataclass(frozen=True)
class WeightFormat:
    """How a format stores a weight."""

    recipe: Recipe
    codes: Slot
    scales: Slot
    storage: Storage = CANONICAL
    transposed_codes: bool = False
    """Whether the codes, once they are packed as `storage` says, are stored column by column."""
    transposed_scales: bool = False
    """The same for the scales, the zero points and the offsets."""
    zero_points: Slot | None = None
    """A format may store them for a symmetric recipe too, and its loaders then apply them."""
    offsets: Slot | None = None
    """For each block, what is added to the stored code times the scale."""
    groups: Slot | None = None
    """Each column's group. A module without this tensor has runs of columns."""
    stated_shape: Slot | None = None
    signed_scales: bool = False
    """Whether its producers give a scale the sign that puts the block's extreme at the lowest code."""
    second_level: str | None = None
    """The role of NVFP4's global scale."""
    encodes: bool = False
    """Whether that one, and an NVFP4 input scale, divide where they could multiply."""
    is_amax: bool = False
    """Whether that one is the weight's amax, from which the multiplier follows."""
    input_scale: str | None = None
    """The role of the static input scale, where there must be one."""
    needs: tuple[str, ...] = ()
    """Other roles that the config calls for."""
    extras: tuple[str, ...] = ()
    """Other roles that its loaders know."""
    follows_a_rule: bool = True
    """False where its producers search for their scales, or have a rule that no recipe has."""

    @property
    def input_is_fp8(self) -> bool:
        """Where inputs have one static scale. They are integers only beside INT8 weights."""
        return self.recipe.family != "int8"

    @property
    def roles(self) -> set[str | None]:
        """All that its loaders know."""
        slots = (self.codes, self.scales, self.zero_points, self.offsets, self.groups, self.stated_shape)
        return {*(slot.role for slot in slots if slot), self.second_level, self.input_scale, *self.extras}

    @property
    def label(self) -> str:
        recipe = self.recipe
        if recipe.scale_format:
            return recipe.family
        label = f"{recipe.get('map') or recipe.family} {recipe['block']}"
        if self.offsets:
            return f"{label} with offsets"
        if recipe.has_zero_points:
            return f"{label} with zero points"
        return f"{label} nested" if recipe.nested else label


@dataclass(frozen=True)
class Weight:
    module: str
    format: WeightFormat
    storage: Storage
    shape: tuple[int, int]
    codes: StoredMatrix
    scales: StoredMatrix
    expert: int | None = None
    """Its place, where the module is a stack."""
    second_level: float | None = None
    """As stored."""
    zero_points: StoredMatrix | None = None
    groups: Stored | None = None
    """Each column's group, where groups are not runs of columns."""
    offsets: StoredMatrix | None = None
    is_weighed: bool = False
    """Whether its scales were chosen by an importance matrix, which the file does not hold."""
    is_of_llama_cpp: ClassVar[bool] = False
    """Whether a search like llama.cpp's made it, in the place of GPTQ, AWQ or tuning, and perhaps from an fp16 copy."""

    @property
    def on_a_lattice(self) -> bool:
        """Whether its codes stand for several values at once."""
        return False

    @property
    def shortest_loss(self) -> int:
        """The length of the shortest run whose values no producer gives up."""
        return RUN

    @property
    def grid(self) -> Grid:
        return Grid.of(self.format.recipe, self.shape)

    @property
    def bits(self) -> int:
        return self.format.recipe.element.bits

    @property
    def subject(self) -> str:
        """How a sentence about its module speaks of it."""
        return "its" if self.expert is None else f"expert {self.expert}'s"

    @property
    def tensor_scale(self) -> float:
        """The multiplier that decodes."""
        if self.second_level is None:
            return 1.0
        if self.format.is_amax:
            return self.second_level / self.format.recipe.numerator
        if not self.format.encodes:
            return self.second_level
        return 1 / self.second_level if self.second_level else math.inf

    @property
    def scale_dtype(self) -> torch.dtype:
        return FLOATS.get(self.scales.stored.dtype, torch.float32)

    @property
    def has_fp16_scales(self) -> bool:
        """The smallest are then rounded coarsely, after their codes were made."""
        return self.scale_dtype is torch.float16

    @property
    def row_multiple(self) -> int:
        """Parts hold whole blocks, and whole words of codes and of zero points."""
        multiple = _FEWEST_ROWS
        if isinstance(self.storage.zero_point_words, WholeFields):
            multiple = math.lcm(multiple, 32 // self.format.recipe.element.bits)
        if self.storage.packing and self.storage.transposed_codes:
            multiple = math.lcm(multiple, self.storage.packing.tile[1])
        return multiple * self.grid.block_rows if self.zero_points else math.lcm(multiple, self.grid.block_rows)

    def runs(self, elements: int = _PART) -> Iterator[range]:
        rows, columns = self.shape
        return runs_of(rows, max(elements // (columns * self.row_multiple), 1) * self.row_multiple)

    def frame(self, rows: range) -> Frame:
        recipe = self.format.recipe.without_nesting
        return Frame(recipe, Grid.of(recipe, (len(rows), self.shape[1])))

    def code_bytes(self, rows: range) -> Tensor:
        """`rows` must start at a multiple of `row_multiple`."""
        ends = (rows.start, rows.stop, self.shape[0])
        before, through, whole = (self.storage.code_shape(self.frame(range(end))) for end in ends)
        size = self.codes.stored.read_as.itemsize
        if before[0] < whole[0]:  # Rows of the weight lie in stored rows, and not in stored columns.
            by_rows = replace(self.codes, rows=whole[0], columns=whole[1] // size)
            return by_rows.read(range(before[0], through[0])).view(torch.uint8)
        by_columns = replace(self.codes, rows=whole[1] // size, columns=whole[0], transposed=True)
        return as_bytes(by_columns.read(range(before[1] // size, through[1] // size)).T)

    def block_scales(self, rows: range) -> Tensor:
        """Bytes where the recipe has a scale format, and otherwise float32."""
        return self.storage.read_scales(self.stored_scales(rows).flatten(), self.frame(rows))[0]["scales"]

    def stored_scales(self, rows: range) -> Tensor:
        return self.scales.read(self.scale_rows(rows))

    def stored_offsets(self, rows: range) -> Tensor:
        assert self.offsets
        return self.offsets.read(self.scale_rows(rows)).float()

    def stored_zero_points(self, rows: range) -> Tensor | None:
        if self.zero_points is None:
            return None
        wanted = self.scale_rows(rows)
        if (packing := self.storage.zero_point_words) and self.zero_points.stored.dtype == "I32":
            bits = self.format.recipe.element.bits
            first, end = (packing.byte_shape(1, row, bits)[1] // 4 for row in (wanted.start, wanted.stop))
            wanted = range(first, end)
        return self.zero_points.read(wanted)

    def scale_rows(self, rows: range) -> range:
        return range(1) if self.format.recipe.per_tensor else _covering(rows, self.grid.block_rows)

    def scale_slack(self, rows: range) -> Tensor | None:
        """Where the scales were quantized after the codes were made: how far each may have moved."""
        return None

    def part(self, rows: range, x: Tensor | None = None) -> "Slice":
        """`x` holds the same rows of the original."""
        recipe = self.format.recipe.without_nesting
        data = self.code_bytes(rows)
        has_signs = self.codes.stored.dtype == "I8" and not self.storage.packing
        codes, _ = self.storage.read_codes(data.view(torch.int8) if has_signs else data, self.frame(rows))
        has_original = x is not None
        x = torch.zeros(()).expand(codes.shape) if x is None else x
        codes, x = self.by_groups(codes), self.by_groups(x)
        scales, zero_points = self._scales_and_zero_points(rows)
        output = Quantized(codes, scales, zero_points=zero_points)
        if self.second_level is not None:
            stored = torch.tensor(self.tensor_scale if self.format.is_amax else self.second_level, device=codes.device)
            decode, encode = (1 / stored, stored) if self.format.encodes else (stored, 1 / stored)
            task = Task(recipe.but(scale="given"), x, tensor_scale=decode, global_scale=encode)
        elif recipe.per_tensor:
            given = zero_points if recipe.has_zero_points else None
            task = Task(recipe.but(scale="given"), x, scales=scales, zero_points=given)
        else:
            task = Task(recipe, x)
        part = Slice(self, rows, task, output, has_original)
        if self.offsets is None:
            return part
        offsets = self.stored_offsets(rows).to(scales.device)
        return part.with_offsets(offsets + half_range(recipe) * scales if self.format.storage.unsigned else offsets)

    def misread(self) -> Iterator[tuple["Weight", Flaw]]:
        """The same bytes as other storages have them, each with the fault that it would mean."""
        format = self.format
        if format.second_level:
            other = replace(self, format=replace(format, encodes=not format.encodes))
            yield other, Flaw("inverse-scales", "global scale is inverted")
        frame = self.frame(range(self.shape[0]))
        shape = self.storage.code_shape(frame)
        for misreading in misreadings(self.storage, frame):
            # A stack that lies on its side has been transposed by its reader already.
            is_reshaped = misreading.storage.transposed_codes or misreading.storage.code_shape(frame) != shape
            is_idle = misreading.field == "zero_points" and self.offsets
            if misreading.declared == self.storage and not (is_reshaped and self.codes.transposed) and not is_idle:
                yield replace(self, storage=misreading.storage), Flaw(misreading.cause, misreading.text)
        for offset in (-2, 2) if format.recipe.scheme == "mx" else ():  # In a kernel the judge measures such a factor.
            other = replace(self, storage=replace(self.storage, exponent_bias=127 + offset))
            yield other, Flaw("scale-bias", f"exponents are off by {offset}")

    def by_groups(self, values: Tensor) -> Tensor:
        """With the last axis in the order that a part has, where each group is a run of columns."""
        return values.gather(-1, self._order.to(values.device).expand(values.shape)) if self.groups else values

    @cached_property
    def _order(self) -> Tensor:
        assert self.groups
        return self.groups.read().argsort(stable=True)

    def values(self, rows: range) -> Tensor:
        """Decoded, in the model's own order of columns."""
        decoded = self.part(rows).decoded
        return decoded[:, self._order.argsort()] if self.groups else decoded

    def _scales_and_zero_points(self, rows: range) -> tuple[Tensor, Tensor | None]:
        if self.storage.scales == ROW_MAJOR and self.storage.zero_points is None:
            scales = self.block_scales(rows)
            return scales, self._zero_points(rows, scales.shape)
        wanted = self.scale_rows(rows)
        scales, points = self._of_all_blocks
        return scales[wanted.start : wanted.stop], None if points is None else points[wanted.start : wanted.stop]

    @cached_property
    def _of_all_blocks(self) -> tuple[Tensor, Tensor | None]:
        """For a misreading under which the scales of some rows do not lie together."""
        rows = range(self.shape[0])
        scales = self.block_scales(rows)
        return scales, self._zero_points(rows, scales.shape)

    def _zero_points(self, rows: range, shape: torch.Size) -> Tensor | None:
        stored = self.stored_zero_points(rows)
        points = self.storage.read_zero_points(None if stored is None else stored.flatten(), shape, self.frame(rows))
        return points if self.format.recipe.has_zero_points or (points is not None and points.any()) else None


@dataclass(frozen=True)
class PlainWeight:
    """A matrix that is not quantized, which can be read as a `Weight` can."""

    module: str
    stored: StoredMatrix
    expert: int | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.stored.rows, self.stored.columns

    def runs(self, elements: int = _PART) -> Iterator[range]:
        return runs_of(self.stored.rows, max(elements // self.stored.columns, 1))

    def values(self, rows: range) -> Tensor:
        return self.stored.read(rows).float()


Matrix = Weight | PlainWeight


@dataclass(frozen=True, eq=False)
class Slice:
    """Some rows of a weight. Its task takes a scale that the whole tensor shares as given."""

    weight: Weight
    rows: range
    task: Task
    output: Quantized
    has_original: bool
    offsets: Tensor | None = None
    """For each block, what its format adds to every value. The output has them as zero points that are not whole."""

    @cached_property
    def decoded(self) -> Tensor:
        if self.offsets is None:
            return reference.dequantize(self.task, self.output)
        values = reference.dequantize(self.task, replace(self.output, zero_points=None))
        return self.task.grid.join(self.task.split(values) + self.task.per_block(self.offsets)[:, None])

    def with_offsets(self, offsets: Tensor) -> "Slice":
        """For a format in which a value is its signed code times the scale, plus an offset."""
        zero_points = (-offsets / self.output.scales).nan_to_num(0, 0, 0)
        return replace(self, output=replace(self.output, zero_points=zero_points), offsets=offsets)

    @cached_property
    def x(self) -> Tensor:
        """The original's values, in float32."""
        return self.task.x.float()

    @cached_property
    def difference(self) -> Tensor:
        return self.decoded - self.x

    @cached_property
    def expected(self) -> Quantized:
        return reference.quantize(self.task, {})

    def showing(self, flaw: Flaw, marks: Tensor) -> Flaw:
        """With the number of blocks that have a mark, and the first of them. `marks` has one block per row."""
        blocks = marks.any(dim=1).nonzero()[:, 0]
        if not len(blocks):
            return flaw
        return replace(flaw, blocks=len(blocks), excerpt=self.block_shown(int(blocks[0]), marks[blocks[0]]))

    def block_shown(self, block: int, marks: Tensor) -> Excerpt:
        whole = Task(self.task.recipe, torch.empty(self.weight.shape, device="meta"))
        before = Grid.of(self.task.recipe, (self.rows.start, self.weight.shape[1])).count
        has_a_rule = self.has_original and self.weight.format.follows_a_rule
        outputs = {"checkpoint": self.output} | ({"expected": self.expected} if has_a_rule else {})
        found = excerpt(self.task, outputs, block, marks.expand(self.task.grid.size), (whole, before + block))
        if self.weight.expert is not None:
            found = replace(found, position=f"expert {self.weight.expert}, {found.position}")
        if self.has_original:
            return found
        return replace(found, inputs=(), neighbours=(), sides=(replace(found.sides[0], scaled=()),))


def _covering(rows: range, step: int) -> range:
    """The runs of `step` rows in which these lie."""
    return range(rows.start // step, ceil_div(rows.stop, step))
