"""A short script that shows a finding with the library at fault and torch alone, to paste into its tracker."""

import inspect
import textwrap
from pathlib import Path
from typing import Any

import torch

from ...backends.adapters.base import Adapter
from ...backends.function import FunctionBackend
from ...backends.protocol import Quantized, Task
from ...backends.spec.formats import raw_bits
from ..stored.reproducer import Header

_MOST_LITERALS = 600
_BYTES = "def as_bytes(tensor):\n    return tensor.contiguous().flatten().view(torch.uint8).cpu()"

# Each leaves the varied call's result in `out`.
_VARIED = {
    "transposed": "out = call(x.mT.contiguous().mT)",
    "every-other-row": "out = call(x.repeat_interleave(2, dim=0)[::2])",
    "leading-columns": "out = call(torch.nn.functional.pad(x, (0, 64), value=416)[..., :-64])",
    "offset": "out = call(torch.nn.functional.pad(x.flatten(), (128, 0))[128:].view(x.shape))",
    "misaligned": "out = call(torch.nn.functional.pad(x.flatten(), (1, 0))[1:].view(x.shape))",
    "dirty": "torch.use_deterministic_algorithms(True, warn_only=True)  # torch.empty now holds 0xFF\nout = call(x)",
    "repeated": "out = call(x)  # may take several runs",
    "interleaved": "out = call(x)\ncall(x.flip(-1) * 3 + 1)",
    "side-stream": """buffer = x.flip(-1) * 3 + 1
torch.cuda.synchronize()
with torch.cuda.stream(torch.cuda.Stream()):
    call(buffer)
    torch.cuda.synchronize()
    torch.cuda._sleep(100_000_000)  # a producer that is still running
    out = call(buffer.copy_(x))
torch.cuda.synchronize()""",
    "graph": """buffer, graph = x.flip(-1) * 3 + 1, torch.cuda.CUDAGraph()
with torch.cuda.graph(graph, capture_error_mode="relaxed"):
    out = call(buffer)
torch.cuda.synchronize()
buffer.copy_(x)
graph.replay()""",
}


def standalone(
    backend: Any, task: Task, header: Header, file: Path, output: Quantized, expected: Quantized, block: int | None
) -> str | None:
    """None for a backend that has no call of its own to show, such as a recording."""
    if isinstance(backend, Adapter):
        call, operands = backend.call(task), backend.operands(task)
        definition = inspect.getsource(call.function)
        name, arguments = call.function.__name__, [f"{key}={value!r}" for key, value in call.arguments.items()]
    elif isinstance(backend, FunctionBackend) and (definition := _import_of(backend)):
        name, operands, arguments = "quantize", {"x": task.x}, []
    else:
        return None
    info, machine = header.backends[0], header.environment
    about = f"{info.name} {info.version}".strip() + f", {header.recipe}: {header.text}."
    parts = [
        textwrap.fill(about, 110, initial_indent="# ", subsequent_indent="# "),
        f"# Seen with torch {machine['torch']} on {machine['hardware']}. Found by samebits.",
        "from typing import Any\n\nimport torch\n\n" if "Any" in definition else "import torch\n\n",
        f"{definition}\n\n{_BYTES}\n\n",
        *(_literal(key, tensor, file, backend.device) for key, tensor in operands.items()),
        f"call = lambda x: {name}({', '.join(['x', *(f'{key}={key}' for key in operands if key != 'x'), *arguments])})",
    ]
    if header.variation:
        parts += ["plain = {key: as_bytes(value) for key, value in call(x).items()}", _VARIED[header.variation]]
        parts.append('for key in plain:\n    assert torch.equal(as_bytes(out[key]), plain[key]), f"{key} differ"')
    else:
        parts += ["out = call(x)", "print(x, out, sep='\\n')", *_assertion(backend, task, output, expected, block)]
    return "\n".join(parts) + "\n"


def _import_of(backend: FunctionBackend) -> str | None:
    place, _, function = backend.name.rpartition(":")
    if not place or {"recipe", "tokens"} & set(inspect.signature(backend.function).parameters):
        return None
    if place.endswith(".py"):
        return f"import runpy\n\nquantize = runpy.run_path({place!r})[{function!r}]\n"
    return f"from {place} import {function} as quantize\n"


def _literal(name: str, tensor: torch.Tensor, file: Path, device: str) -> str:
    device = tensor.device.type if device == "any" else device
    flat = tensor.flatten().cpu()
    places = raw_bits(flat).nonzero()[:, 0]
    if len(places) > _MOST_LITERALS and name != "code":
        return f"from safetensors.torch import load_file\n{name} = load_file({file.name!r})[{name!r}].to({device!r})"
    values = ", ".join(repr(v) if abs(v) < torch.inf else f"float('{v}')" for v in flat[places].float().tolist())
    lines = [f"{name} = torch.zeros({flat.numel()})"]
    if len(places):
        index = ":" if len(places) == len(flat) else places.tolist()
        lines += textwrap.wrap(f"{name}[{index}] = torch.tensor([{values}])", 110, subsequent_indent="    ")
    return "\n".join([*lines, f"{name} = {name}.view({tuple(tensor.shape)}).to({device!r}, {tensor.dtype})"])


def _assertion(backend: Any, task: Task, output: Quantized, expected: Quantized, block: int | None) -> list[str]:
    """Points at the first native scale or code that is not what it should be."""
    if block is None or task.tokens is not None or task.recipe.nested:
        return []
    form, grid, native = backend.form(task), task.grid, output.native
    given, right = (grid.per_block(side.scales)[block] for side in (output, expected))
    if not torch.equal(raw_bits(given), raw_bits(right)):
        index, wide = form.scale_index(native["scales"], task, block), given.dtype == torch.float32
        read = f'out["scales"].flatten()[{index}].item()' if wide else f'as_bytes(out["scales"])[{index}].item()'
        value = (right.reciprocal() if form.inverse else right).item()
        return [f"scale = {read}", f'assert scale == {value!r}, f"the scale is {{scale}}, and should be {value!r}"']
    given, right = (grid.split(side.codes)[block] for side in (output, expected))
    decode = task.recipe.element.decode
    places = (decode(given) != decode(right)).nonzero()[:, 0].tolist()
    if not places:
        return []
    rows, columns = grid.span(block)
    row, column = rows[0] + places[0] // grid.block_columns, columns[0] + places[0] % grid.block_columns
    index, shift = form.code_index(native["codes"], task, row, column)
    code, value = int(right[places[0]]), float(decode(right[places[0]]))
    return [
        f'code = as_bytes(out["codes"])[{index}].item()' + ("" if shift is None else f" >> {shift} & 15"),
        f'assert code == {code}, f"element ({row}, {column}) has code {{code}}, and should have {code} ({value:g})"',
    ]
