"""Makes weights of a module's tensors, once their dtypes and shapes are what the format gives."""

import math
from collections.abc import Collection, Iterator

import torch

from ....backends.native.layouts import SCALE_LAYOUTS
from ....backends.spec.grid import Grid
from ....reports.model import Verdict
from ..files.folder import StoredModule
from ..files.tensors import FLOATS, Stored, StoredMatrix
from ..flaws import Flaw, Unreadable
from ..weight import Slot, Weight, WeightFormat


def assemble(module: StoredModule, format: WeightFormat, stacked: bool | None = None) -> list[Weight]:
    """One weight, or one for each expert. Unless `stacked` says, three axes make a stack."""
    slots = [format.codes, format.scales, *filter(None, (format.zero_points, format.offsets, format.stated_shape))]
    if format.second_level:
        slots.append(Slot(format.second_level, tuple(FLOATS)))
    if format.groups and format.groups.role in module.tensors:
        slots.append(format.groups)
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
    """`transposed` turns each of the format's matrices."""
    codes = module.tensors[format.codes.role]
    experts = codes.shape[0] if stacked else 1
    sides = codes.shape[1:] if stacked else codes.shape
    turns_codes, turns_scales = format.transposed_codes != transposed, format.transposed_scales != transposed
    height, *rest = reversed(sides) if turns_codes else sides
    width = math.prod(rest)
    shape = _weight_shape(module, format, height, width * codes.read_as.itemsize)
    down, across = Grid.of(format.recipe, shape).scale_shape

    def matrices(role: str, rows: int, columns: int) -> list[StoredMatrix]:
        stored = module.tensors[role]
        if stored.count == 1 == rows * columns:
            return [StoredMatrix(stored, 1, 1)] * experts
        _check_shape(stored, role, [experts, columns, rows] if turns_scales else [experts, rows, columns], shape)
        return [StoredMatrix(stored, rows, columns, index, turns_scales) for index in range(experts)]

    scales = matrices(format.scales.role, down, across)
    second_levels = matrices(format.second_level, 1, 1) if format.second_level else None
    offsets = matrices(format.offsets.role, down, across) if format.offsets else None
    zero_points = None
    if format.zero_points:
        height_of_points = down
        if (packing := format.storage.zero_point_words) and module.tensors[format.zero_points.role].dtype == "I32":
            height_of_points = packing.byte_shape(across, down, format.recipe.element.bits)[1] // 4
        zero_points = matrices(format.zero_points.role, height_of_points, across)
    groups = _groups(module, format, shape[1])
    for index in range(experts):
        yield Weight(
            module.name,
            format,
            format.storage,
            shape,
            StoredMatrix(codes, height, width, index, turns_codes),
            scales[index],
            index if stacked else None,
            float(second_levels[index].read(range(1))) if second_levels else None,
            zero_points[index] if zero_points else None,
            groups,
            offsets[index] if offsets else None,
        )


def _weight_shape(module: StoredModule, format: WeightFormat, height: int, row_bytes: int) -> tuple[int, int]:
    packing = format.storage.packing
    if packing is None:
        return height, row_bytes
    bits = format.recipe.element.bits
    rows, columns = height * packing.tile[0], row_bytes * 8 // bits // packing.tile[0]
    held = f"there are {rows}x{columns} codes of {bits} bits"
    if format.stated_shape:
        stated = module.tensors[format.stated_shape.role]
        sizes = stated.read(range(min(stated.count, 4))).tolist()
        if len(sizes) < 2 or packing.byte_shape(sizes[-2], sizes[-1], bits) != (height, row_bytes):
            raise Unreadable(Flaw("wrong-shape", f"{format.stated_shape.role} says {sizes}, and {held}"))
        return height, sizes[-1]
    if packing.byte_shape(rows, columns, bits) != (height, row_bytes):
        raise Unreadable(Flaw("wrong-shape", f"{held}, which do not fill the blocks of their packing"))
    return (columns, rows) if format.storage.transposed_codes else (rows, columns)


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
    """None where the groups are runs of columns."""
    if format.groups is None or not (stored := module.tensors.get(format.groups.role)):
        return None
    if stored.count == columns:
        groups = stored.read()
        runs = torch.arange(columns) // (format.recipe.block[1] or columns)
        if (groups == runs).all() or (groups == -1).all():  # Loaders pass over one that was never filled in.
            return None
        if (groups.sort().values == runs).all():
            return stored
    raise Unreadable(Flaw("damaged-state", f"{format.groups.role} does not deal {columns:,} columns into equal groups"))
