"""Other ways to make the same call. A quantizer that gives other bits under one of them is wrong."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..backends.base import Backend
from ..backends.machine.streams import behind_a_producer, refuse_unless_capturable, replayed
from ..backends.spec import Quantized, Task
from ..backends.spec.formats import raw_bits


@dataclass(frozen=True)
class Variation:
    perform: Callable[[Backend, Task], list[Quantized]]
    """Returns outputs that must all equal the plain call's."""
    cause: str
    text: str
    script: str
    """The same for a standalone script, which has `call` and `x`. It leaves the result in `out`."""
    may_refuse: bool = False
    """Whether any exception counts as a refusal."""
    needs_gpu: bool = False


def transposed(x: Tensor) -> Tensor:
    return x.transpose(-1, -2).contiguous().transpose(-1, -2) if x.ndim > 1 else x


def _within(shape: tuple[int, ...], cut: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`x` as a view of a larger tensor whose other elements are large enough to be noticed."""
    return cut(x.new_full(shape, 416.0)).copy_(x)


def every_other_row(x: Tensor) -> Tensor:
    return _within((2 * len(x), *x.shape[1:]), lambda whole: whole[::2], x)


def leading_columns(x: Tensor) -> Tensor:
    return _within((*x.shape[:-1], x.shape[-1] + 64), lambda whole: whole[..., : x.shape[-1]], x)


def offset(x: Tensor) -> Tensor:
    return _within((x.numel() + 256,), lambda whole: whole[128:-128].view(x.shape), x)


def misaligned(x: Tensor) -> Tensor:
    return _within((x.numel() + 2,), lambda whole: whole[1:-1].view(x.shape), x)


def _on_a_view(view: Callable[[Tensor], Tensor], backend: Backend, task: Task) -> list[Quantized]:
    viewed = replace(task, x=view(task.x))
    if reason := backend.declines(viewed):
        raise NotImplementedError(reason)
    return [backend.quantize(viewed)]


def other_values(x: Tensor) -> Tensor:
    """A tensor like `x` with other, larger values in other places."""
    return ((x.float().flatten().flip(0) * 3 + 1).clamp(-448, 448)).to(x.dtype).view(x.shape)


def _decoy(task: Task) -> Task:
    """The same call with other values in every operand, in memory of its own."""
    changes = {"x": other_values(task.x)}
    factors = {"tensor_scale": 4.0, "global_scale": 0.25, "scales": 4.0, "zero_points": 0, "weight": 0.5, "signs": -1}
    for name, factor in factors.items():
        if (operand := getattr(task, name)) is not None:
            changes[name] = operand * factor
    if task.counts is not None:
        changes["counts"] = task.counts // 2
    if task.offsets is not None:
        changes["offsets"] = task.offsets.where(task.offsets == task.offsets[-1], 0)
    return replace(task, **changes)


def _refilled(decoy: Task, task: Task) -> Task:
    """The decoy's memory, now holding the task's values."""
    for buffer, operand in zip(decoy.tensors(), task.tensors(), strict=True):
        if buffer is not operand:
            buffer.copy_(operand)
    return replace(decoy)


@contextmanager
def dirty_memory() -> Iterator[None]:
    """Every `torch.empty` comes back full of 0xFF bytes or NaN, as a well-used allocator might leave it."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")  # use_deterministic_algorithms would take seconds to import Inductor.
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*deterministic")
            yield
    finally:
        torch.set_deterministic_debug_mode(before)


class ZeroedMemory(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if "empty" in func.__name__ and isinstance(result, Tensor) and result.numel():
            result.untyped_storage().fill_(0)  # pyright: ignore[reportAttributeAccessIssue]
        return result


def _zeroed(backend: Backend, task: Task) -> list[Quantized]:
    with ZeroedMemory():
        return [backend.quantize(task)]


def _dirty(backend: Backend, task: Task) -> list[Quantized]:
    with dirty_memory():
        return [backend.quantize(task)]


def _repeated(backend: Backend, task: Task) -> list[Quantized]:
    with dirty_memory():
        return [backend.quantize(task.map(Tensor.clone)).map(Tensor.clone) for _ in range(12)]


def _interleaved(backend: Backend, task: Task) -> list[Quantized]:
    """Other values go through first, in the same memory. The result must also outlive a later call."""
    decoy = _decoy(task)
    backend.quantize(decoy)
    result = backend.quantize(_refilled(decoy, task))
    backend.quantize(_decoy(task))
    return [result]


def _next_call(backend: Backend, task: Task) -> list[Quantized]:
    """The generator is seeded for one call, and left as it is for this one."""
    backend.quantize(task.map(Tensor.clone))
    return [backend.quantize(replace(task, seed=None))]


def _side_stream(backend: Backend, task: Task) -> list[Quantized]:
    """On two streams, since one may share a hardware queue with the kernel's own, which would hide the race."""
    return [_behind_a_producer(backend, task) for _ in range(2)]


def _behind_a_producer(backend: Backend, task: Task) -> Quantized:
    decoy = _decoy(task)
    return behind_a_producer(
        lambda: backend.bare_call(replace(decoy)), partial(_refilled, decoy, task), partial(_copied, backend, task)
    )


def _graph(backend: Backend, task: Task) -> list[Quantized]:
    if task.recipe.stochastic:
        raise NotImplementedError("is not replayed from a graph, where it may draw other noise")
    plain = _elements(backend.quantize(task.map(Tensor.clone))).clone()
    keeps_to_the_stream = all(torch.equal(plain, _elements(output)) for output in _side_stream(backend, task))
    refuse_unless_capturable(partial(backend.bare_call, task.map(Tensor.clone)), keeps_to_the_stream)
    decoy = _decoy(task)
    return [
        replayed(partial(backend.bare_call, decoy), partial(_refilled, decoy, task), partial(_copied, backend, task))
    ]


def _copied(backend: Backend, task: Task, returned: Any) -> Quantized:
    """What a bare call returned, as it is at this point of the current stream."""
    return backend.canonical(returned, task).map(Tensor.clone)


def _elements(output: Quantized) -> Tensor:
    return output.codes if output.values is None else raw_bits(output.values)


def _strided(view: Callable[[Tensor], Tensor], source: str) -> Variation:
    text = "a strided view gives other bits than its contiguous copy: the strides are not respected"
    return Variation(partial(_on_a_view, view), "strides", text, f"out = call({source})", may_refuse=True)


def _shifted(view: Callable[[Tensor], Tensor], source: str) -> Variation:
    text = "a view that starts inside its storage gives other bits than its copy"
    return Variation(partial(_on_a_view, view), "storage-offset", text, f"out = call({source})", may_refuse=True)


_SIDE_STREAM_SCRIPT = """buffer = x.flip(-1) * 3 + 1
torch.cuda.synchronize()
with torch.cuda.stream(torch.cuda.Stream()):
    call(buffer)
    torch.cuda.synchronize()
    torch.cuda._sleep(100_000_000)  # a producer that is still running
    out = call(buffer.copy_(x))
torch.cuda.synchronize()"""

_GRAPH_SCRIPT = """buffer, graph = x.flip(-1) * 3 + 1, torch.cuda.CUDAGraph()
with torch.cuda.graph(graph, capture_error_mode="relaxed"):
    out = call(buffer)
torch.cuda.synchronize()
buffer.copy_(x)
graph.replay()"""

VIEWS = {
    "transposed": _strided(transposed, "x.mT.contiguous().mT"),
    "every-other-row": _strided(every_other_row, "x.repeat_interleave(2, dim=0)[::2]"),
    "leading-columns": _strided(leading_columns, "torch.nn.functional.pad(x, (0, 64), value=416)[..., :-64]"),
    "offset": _shifted(offset, "torch.nn.functional.pad(x.flatten(), (128, 0))[128:].view(x.shape)"),
    "misaligned": _shifted(misaligned, "torch.nn.functional.pad(x.flatten(), (1, 0))[1:].view(x.shape)"),
}

VARIATIONS = {
    **VIEWS,
    "dirty": Variation(
        _dirty,
        "unwritten",
        "part of the output is never written and keeps what the allocator held",
        "torch.use_deterministic_algorithms(True, warn_only=True)  # torch.empty now holds 0xFF\nout = call(x)",
    ),
    "repeated": Variation(
        _repeated,
        "nondeterministic",
        "the same call gives other bits when repeated, as in a race",
        "out = call(x)  # may take several runs",
    ),
    "interleaved": Variation(
        _interleaved,
        "shared-state",
        "calls share state: one call's data shows in another's result",
        "out = call(x)\ncall(x.flip(-1) * 3 + 1)",
    ),
    "side-stream": Variation(
        _side_stream,
        "stream",
        "the kernel does not run on the current stream: it starts early or ends late",
        _SIDE_STREAM_SCRIPT,
        needs_gpu=True,
    ),
    "graph": Variation(
        _graph,
        "stream",
        "the kernel does not run on the current stream, or bakes values in: a graph replay is stale",
        _GRAPH_SCRIPT,
        needs_gpu=True,
    ),
}

WAYS_TO_CALL = VARIATIONS | {
    "zeroed": replace(VARIATIONS["dirty"], perform=_zeroed),
    "next-call": replace(VARIATIONS["dirty"], perform=_next_call),
}
"""Diagnosis also fills fresh memory with zeros, to hold against `dirty`, and lets a stochastic kernel draw again."""
