"""A short script that shows a finding with the library at fault and torch alone, to paste into its tracker."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ...backends.base import Standalone
from ...backends.native.form import NativeForm
from ...backends.native.scale_storage import Frame
from ...backends.spec import Quantized, Task
from ...backends.spec.formats import INPUT_DTYPES, raw_bits
from ...backends.spec.task import OPERANDS
from ...cases.variations import VARIATIONS
from ...reports.words import printable
from ..judge.allowances import ROUNDING
from ..judge.evidence import Evidence
from ..judge.values import explains
from ..stored.reproducer import Header

_MOST_LITERALS = 600
_WIDTH = 110
_BYTES = "def as_bytes(tensor):\n    return tensor.contiguous().flatten().view(torch.uint8).cpu()"


def script(call: Standalone, header: Header, file: Path, device: str, ending: Sequence[str]) -> str:
    """`file` is the reproducer. `ending` is from `plain_call` or `varied_call`."""
    info = header.backends[0]
    machine = header.environment
    about = printable(f"{info.name} {info.version}".strip() + f", {header.recipe}: {header.text}.")
    arguments = ["x", *(f"{name}={name}" for name in call.operands if name != "x")]
    arguments += [f"{name}={value!r}" for name, value in call.arguments.items()]
    lines = [
        textwrap.fill(about, _WIDTH, initial_indent="# ", subsequent_indent="# "),
        f"# Seen with torch {machine['torch']} on {machine['hardware']}. Found by samebits.",
        "from typing import Any\n\nimport torch\n\n" if "Any" in call.source else "import torch\n\n",
        f"{call.source}\n\n{_BYTES}\n\n",
        *(_literal(name, tensor, file, device) for name, tensor in call.operands.items()),
        _definition(f"{call.function}({', '.join(arguments)})", call.seed),
        *ending,
    ]
    return "\n".join(lines) + "\n"


def _definition(expression: str, seed: int | None) -> str:
    if seed is None:
        return f"call = lambda x: {expression}"
    return f"\n\ndef call(x):\n    torch.manual_seed({seed})\n    return {expression}\n\n"


def varied_call(variation: str) -> list[str]:
    return [
        "plain = {key: as_bytes(value) for key, value in call(x).items() if value is not None}",
        VARIATIONS[variation].script,
        'for key in plain:\n    assert torch.equal(as_bytes(out[key]), plain[key]), f"{key} differ"',
    ]


def plain_call(form: NativeForm, task: Task, output: Quantized, expected: Quantized, block: int | None) -> list[str]:
    """It points at the first native scale or code that is not what it should be, where that has a plain place."""
    lines = ["out = call(x)", "print(x, out, sep='\\n')"]
    if block is None or task.tokens is not None or output.nested_scales:
        return lines
    if output.values is not None:
        return lines + _wrong_value(task, output, expected, block)
    claims = [each(form, task, output, expected, block) for each in (_wrong_scale, _wrong_code)]
    if not task.blocks.x[block].any():  # Any finite scale will do for zeros.
        claims.reverse()
    return lines + (claims[0] or claims[1] or _what_it_decodes_to(task, output, expected, block))


def _what_it_decodes_to(task: Task, output: Quantized, expected: Quantized, block: int) -> list[str]:
    """For an output whose form leaves no plain place to point at."""
    given, right = (Evidence.of(task, each)[block : block + 1].decoded[0] for each in (output, expected))
    place = int((given - right).abs().nan_to_num(math.inf).argmax())
    claim = f"decodes to {float(given[place]):.6g}, and should decode to about {float(right[place]):.6g}"
    return [f"# Element {place} of block {block} {claim}."]


def _literal(name: str, tensor: Tensor, file: Path, device: str) -> str:
    flat = tensor.flatten().cpu()
    places = raw_bits(flat).nonzero()[:, 0]
    if len(places) > _MOST_LITERALS and name in OPERANDS:
        loaded = f"load_file({file.name!r})[{OPERANDS[name]!r}]"
        return f"from safetensors.torch import load_file\n{name} = {loaded}.to({device!r})"
    lines = [f"{name} = torch.zeros({flat.numel()})"]
    if len(places):
        values = ", ".join(repr(v) if math.isfinite(v) else f"float('{v}')" for v in flat[places].float().tolist())
        index = ":"
        if len(places) < len(flat):
            lines += _wrapped(f"places = {places.tolist()}")
            index = "places"
        lines += _wrapped(f"{name}[{index}] = torch.tensor([{values}])")
    lines.append(f"{name} = {name}.view({tuple(tensor.shape)}).to({device!r}, {tensor.dtype})")
    return "\n".join(lines)


def _wrapped(statement: str) -> list[str]:
    """For one that opens a bracket near its start. It is broken at spaces only, and so never inside a number."""
    return textwrap.wrap(statement, _WIDTH, subsequent_indent="    ", break_on_hyphens=False, break_long_words=False)


def _wrong_scale(form: NativeForm, task: Task, output: Quantized, expected: Quantized, block: int) -> list[str]:
    given = task.per_block(output.scales)[block]
    right = task.per_block(expected.scales)[block]
    if torch.equal(raw_bits(given), raw_bits(right)) or form.amaxes_for_scales:
        return []
    stored = output.native["scales"]
    if stored.dtype == torch.int32 or stored.element_size() != given.element_size():
        return []
    index = int(task.per_block(form.storage.scales.locate(stored, Frame.of(task)))[block])
    scales = 'out["scales"].flatten()' if given.is_floating_point() else 'as_bytes(out["scales"])'
    value = (right.reciprocal() if form.inverse else right).item()
    return [
        f"scale = {scales}[{index}].item()",
        f'assert scale == {value!r}, f"the scale is {{scale}}, and should be {value!r}"',
    ]


def _wrong_code(form: NativeForm, task: Task, output: Quantized, expected: Quantized, block: int) -> list[str]:
    grid = task.grid
    decode = task.recipe.element.decode
    right = grid.split(expected.codes)[block]
    places = (decode(grid.split(output.codes)[block]) != decode(right)).nonzero()[:, 0].tolist()
    if not places:
        return []
    rows, columns = grid.span(block)
    row = rows[0] + places[0] // grid.block_columns
    column = columns[0] + places[0] % grid.block_columns
    stored = output.native["codes"]
    if form.unsigned or stored.dtype in INPUT_DTYPES.values():
        return []
    if (place := form.storage.locate_code(stored, row, column, Frame.of(task))) is None:
        return []
    nibble = "" if place.width == 8 else f" >> {place.shift} & {2**place.width - 1}"
    code = int(right[places[0]]) % 2**place.width
    value = float(decode(right[places[0]]))
    return [
        f'code = as_bytes(out["codes"])[{place.byte}].item(){nibble}',
        f'assert code == {code}, f"element ({row}, {column}) has code {{code}}, and should have {code} ({value:g})"',
    ]


def _wrong_value(task: Task, output: Quantized, expected: Quantized, block: int) -> list[str]:
    assert output.values is not None
    right = Evidence.of(task, expected)[block : block + 1]
    given = task.split(output.values)[block : block + 1]
    places = (~explains(right, given))[0].nonzero()[:, 0].tolist()
    if not places:
        return []
    numbers = torch.arange(output.codes.numel(), device=given.device).view(task.grid.shape)
    index = int(task.split(numbers)[block, places[0]])
    value = float(right.decoded[0, places[0]].to(given.dtype))
    return [
        f'value = out["values"].flatten()[{index}].item()',
        f'assert abs(value - {value!r}) <= {abs(value) * ROUNDING.limit!r}, f"element {index} is {{value}}"',
    ]
