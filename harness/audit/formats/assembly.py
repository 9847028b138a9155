"""Makes weights of a module's tensors, once their dtypes and shapes are what the format gives."""

import math
from collections.abc import Collection, Iterator

import torch

from ....backends.native.layouts import SCALE_LAYOUTS
from ....backends.spec.grid import Grid, ceil_div
from ....reports.model import Verdict
from ..files.folder import StoredModule
from ..files.tensors import FLOATS, Stored, StoredMatrix
from ..flaws import Flaw, Unreadable
from ..weight import Slot, Weight, WeightFormat

ZERO_POINTS = Slot("weight_zero_point", ("I8", "I32"))
_SHAPE = Slot("weight_shape", ("I64", "I32"))
_GROUPS = Slot("weight_g_idx", ("I32", "I64"))


def assemble(module: StoredModule, format: WeightFormat, stacked: bool | None = None) -> list[Weight]:
    """One weight, or one for each expert. Unless `stacked` says, three axes make a stack."""
    slots = [format.codes, format.scales]
    if format.second_level:
        slots.append(Slot(format.second_level, tuple(FLOATS)))
    if format.recipe.has_zero_points:
        slots.append(ZERO_POINTS)
    if format.packing == "int32" and _SHAPE.role in format.extras:
        slots.append(_SHAPE)
    if _GROUPS.role in module.tensors:
        slots.append(_GROUPS)
    codes, *_ = filled(module, slots)
    stacked = len(codes.shape) == 3 if stacked is None else stacked
    if len(codes.shape) < 2 + stacked or not codes.count:
        raise Unreadable(Flaw("wrong-shape", f"{format.codes.role} has the shape {list(codes.shape)}"))
    if len(codes.shape) > 3 and not stacked:
        raise Unreadable(Flaw("not-understood", f"its codes have {len(codes.shape)} axes", Verdict.ERROR))
    try:
        return list(_weights(module, format, stacked, transposed=False))
    except Unreadable as upright:
        if len(codes.shape) != 3:
            raise
        try:  # Some stacks are [experts, in, out].
            return list(_weights(module, format, stacked, transposed=True))
        except Unreadable:
            raise upright from None


def filled(module: StoredModule, slots: Collection[Slot]) -> list[Stored]:
    flaws = []
    if missing := [slot.role for slot in slots if slot.role not in module.tensors]:
        flaws.append(Flaw("missing-tensor", f"it has no {' and no '.join(missing)}, only {', '.join(module.tensors)}"))
    for role, dtypes in slots:
        if (stored := module.tensors.get(role)) and stored.dtype not in dtypes:
            flaws.append(Flaw("wrong-dtype", f"{role} is {stored.dtype}, where its format has {' or '.join(dtypes)}"))
    if flaws:
        raise Unreadable(*flaws)
    return [module.tensors[slot.role] for slot in slots]


def _weights(module: StoredModule, format: WeightFormat, stacked: bool, transposed: bool) -> Iterator[Weight]:
    codes = module.tensors[format.codes.role]
    experts = codes.shape[0] if stacked else 1
    sides = codes.shape[1:] if stacked else codes.shape
    height, *rest = reversed(sides) if transposed else sides
    width = math.prod(rest)
    shape = _weight_shape(module, format, height, width * codes.read_as.itemsize)
    down, across = Grid.of(format.recipe, shape).scale_shape
    groups = _groups(module, format, shape[1])

    def matrices(role: str, rows: int, columns: int) -> list[StoredMatrix]:
        stored = module.tensors[role]
        if stored.count == 1 == rows * columns:
            return [StoredMatrix(stored, 1, 1)] * experts
        _check_shape(stored, role, [experts, columns, rows] if transposed else [experts, rows, columns], shape)
        return [StoredMatrix(stored, rows, columns, index, transposed) for index in range(experts)]

    scales = matrices(format.scales.role, down, across)
    second_levels = matrices(format.second_level, 1, 1) if format.second_level else None
    zero_points = None
    if format.recipe.has_zero_points:
        in_words = module.tensors[ZERO_POINTS.role].dtype == "I32"
        height_of_points = ceil_div(down * format.recipe.element.bits, 32) if in_words else down
        zero_points = matrices(ZERO_POINTS.role, height_of_points, across)
    for index in range(experts):
        yield Weight(
            module.name,
            format,
            format.storage,
            shape,
            StoredMatrix(codes, height, width, index, transposed),
            scales[index],
            index if stacked else None,
            float(second_levels[index].read(range(1))) if second_levels else None,
            zero_points[index] if zero_points else None,
            groups,
        )


def _weight_shape(module: StoredModule, format: WeightFormat, height: int, row_bytes: int) -> tuple[int, int]:
    packing = format.storage.packing
    if packing is None:
        return height, row_bytes
    bits = format.recipe.element.bits
    stated = module.tensors.get(_SHAPE.role)
    if packing.word == 1 or stated is None:
        return height * packing.tile[0], row_bytes * 8 // bits // packing.tile[0]
    sizes = stated.read(range(min(stated.count, 4))).tolist()
    if len(sizes) < 2 or sizes[-2] != height or packing.byte_shape(height, sizes[-1], bits)[1] != row_bytes:
        held = f"{height}x{row_bytes * 8 // bits}"
        raise Unreadable(Flaw("wrong-shape", f"weight_shape says {sizes}, and there are {held} codes of {bits} bits"))
    return height, sizes[-1]


def _check_shape(stored: Stored, role: str, wanted: list[int], shape: tuple[int, int]) -> None:
    """Producers differ in the axes of size 1 that they keep."""
    found, needed = ([size for size in sizes if size != 1] for sizes in (stored.shape, wanted))
    if found == needed:
        return
    text = f"{role} has the shape {list(stored.shape)}, where {shape[0]}x{shape[1]} codes need {needed or [1]}"
    if found == needed[::-1]:
        raise Unreadable(Flaw("transposed-scales", text))
    for name, layout in SCALE_LAYOUTS.items() if len(needed) == 2 else ():
        if layout.read_whole and stored.count == math.prod(layout.padded(*needed)) != math.prod(needed):
            raise Unreadable(Flaw("swizzled-scales", f"{text}; that is its size when padded to tiles of {name}"))
    raise Unreadable(Flaw("wrong-shape", text))


def _groups(module: StoredModule, format: WeightFormat, columns: int) -> Stored | None:
    stored = module.tensors.get(_GROUPS.role)
    if stored is None:
        return None
    if stored.count == columns:
        groups = stored.read()
        if (groups == -1).all():  # Never filled in, which loaders take for runs of columns.
            return None
        if (groups.sort().values == torch.arange(columns) // (format.recipe.block[1] or columns)).all():
            return stored
    raise Unreadable(Flaw("damaged-state", f"{_GROUPS.role} does not deal {columns:,} columns into equal groups"))
