"""The ways in which a GEMM is called. The call variations have the names, and the causes, that a quantizer's have."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...backends.gemm.arguments import Arguments, Poison, arguments_for, parameter_names
from ...backends.gemm.kernel import GemmKernel
from ...backends.gemm.task import BOTH, GemmPart, GemmTask, Operand
from ...backends.machine import streams
from ...backends.native.shapes import FormError
from ...backends.spec.formats import raw_bits
from ...cases.variations import VIEWS, dirty_memory

_OUTPUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_REPEATS = 6


class Damage(NamedTuple):
    """What a call has written to that it should not have."""

    cause: str
    text: str


@dataclass(frozen=True)
class Way:
    variation: str | None = None
    viewed: str | None = None
    """The parameter that is a view, under a variation that makes one."""
    poison: Poison = Poison.EVERYWHERE
    memory: Callable[[], AbstractContextManager[Any]] = nullcontext
    """It decides what `torch.empty` holds."""
    adjust: Callable[[Arguments], None] | None = None


PLAIN = Way()


def ways_of(variation: str, kernel: GemmKernel, task: GemmTask) -> list[Way]:
    """Each matrix is a view in a call of its own, since a kernel may refuse one and misread another."""
    if variation not in VIEWS:
        return [Way(variation)]
    names = ["a", "x"] if variation == "misaligned" else ["a", "x", "b", "out"]
    for which, factor in zip(BOTH, (task.product.a, task.product.b), strict=True):
        form = kernel.form(which)
        is_a_plain_matrix = any(factor.block) and form.scale_layout == "linear" and variation != "misaligned"
        names += [f"{which}_scales", f"{which}_zero_points"] if is_a_plain_matrix else []
    return [
        Way(variation, name) for name in names if name in kernel.parameters and name in parameter_names(task.product)
    ]


class Invocation:
    """One task put to one kernel, in one way. That may take several calls."""

    def __init__(self, kernel: GemmKernel, task: GemmTask, device: str, way: Way) -> None:
        self._kernel = kernel
        self._task = task
        self._device = device
        self._way = way
        self._returned_another = False
        self.damage: Damage | None = None

    def results(self) -> list[Tensor]:
        """Each is M by N, and all of them must be valid."""
        match self._way.variation:
            case "repeated":
                return [self._plain() for _ in range(_REPEATS)]
            case "dirty":
                with dirty_memory():
                    return [self._plain()]
            case "refilled":  # Only diagnosis asks for this one.
                return [self._kept(self._refilled())]
            case "interleaved":
                returned = self._refilled()
                self._waited_for(self._decoy()[0])  # The result must outlive a later call.
                return [self._kept(returned)]
            case "side-stream":
                return self._on_side_streams()
            case "graph":
                return [self._from_a_graph()]
        return [self._plain()]

    def _arguments(self, task: GemmTask) -> Arguments:
        arguments = arguments_for(task, self._kernel, self._device, self._way.poison)
        if self._way.viewed in arguments.tensors:
            tensor = arguments.tensors[self._way.viewed]
            arguments.place(self._way.viewed, tensor, 0xFF, *_view(str(self._way.variation), tensor))
        if self._way.adjust:
            self._way.adjust(arguments)
        return arguments

    def _call(self, arguments: Arguments) -> Any:
        """What a function with `out` has written there is its result, whatever it returns."""
        returned = self._kernel.function(**arguments.tensors, **self._kernel.settings)
        out = arguments.tensors.get("out", returned)
        self._returned_another = isinstance(returned, Tensor) and returned is not out
        return out

    def _waited_for(self, arguments: Arguments) -> Any:
        """The GPU is idle before and after, so a kernel on the wrong stream fails only the calls that test streams."""
        self._synchronize()
        with self._way.memory():
            returned = self._call(arguments)
        self._synchronize()
        return returned

    def _synchronize(self) -> None:
        if self._device == "cuda":
            torch.cuda.synchronize()

    def _plain(self) -> Tensor:
        arguments = self._arguments(self._task)
        before = {name: buffer.clone() for name, buffer in arguments.buffers.items()}
        result = self._kept(self._waited_for(arguments))
        if self._returned_another and torch.equal(before["out"], arguments.buffers["out"]) and result.isnan().all():
            raise FormError("it has the parameter out, but leaves that unwritten and returns another tensor")
        self.damage = self.damage or next(_damage_to(arguments, before), None)
        return result

    def _kept(self, returned: Any) -> Tensor:
        task = self._task
        if not isinstance(returned, Tensor):
            raise FormError(f"it must return one tensor, not {type(returned).__name__}")
        if returned.dtype not in _OUTPUT_DTYPES:
            raise FormError(f"its result must be dequantized, in bf16, fp16 or float32, not {returned.dtype}")
        if returned.shape != task.output_shape:
            axes = "[experts, capacity, N]" if task.product.experts == "masked" else "[M, N]"
            raise FormError(
                f"its result must have the shape {axes}, here {task.output_shape}, not {tuple(returned.shape)}"
            )
        dtype = torch.float32 if returned.dtype == torch.float64 else returned.dtype
        return task.live(returned.detach()).to(task.device, dtype, copy=True, memory_format=torch.contiguous_format)

    def _decoy(self) -> tuple[Arguments, Callable[[], None]]:
        """Other values in memory of their own, and what puts the right ones there."""
        decoy = self._arguments(_with_other_values(self._task))
        right = self._arguments(self._task)

        def refill() -> None:
            for name, buffer in decoy.buffers.items():
                buffer.copy_(right.buffers[name])

        return decoy, refill

    def _refilled(self) -> Any:
        """Other values go through first, in the same memory."""
        decoy, refill = self._decoy()
        self._waited_for(decoy)
        refill()
        return self._waited_for(decoy)

    def _on_side_streams(self) -> list[Tensor]:
        """On two, since one may share a hardware queue with the kernel's own, which would hide the race."""
        decoys = self._decoy(), self._decoy()
        return [streams.behind_a_producer(partial(self._call, each), refill, self._kept) for each, refill in decoys]

    def _from_a_graph(self) -> Tensor:
        plain = raw_bits(self._plain())
        keeps_to_the_stream = all(torch.equal(plain, raw_bits(each)) for each in self._on_side_streams())
        streams.refuse_unless_capturable(partial(self._call, self._arguments(self._task)), keeps_to_the_stream)
        decoy, refill = self._decoy()
        return streams.replayed(partial(self._call, decoy), refill, self._kept)


def _view(variation: str, tensor: Tensor) -> tuple[list[int], int]:
    """Its strides, and the element of its storage at which it starts."""
    rows, columns = tensor.shape[-2:]
    pitch = {"every-other-row": 2 * columns, "leading-columns": columns + 64}.get(variation, columns)
    strides = [1, rows] if variation == "transposed" else [pitch, 1]
    return [rows * pitch] * (tensor.ndim - 2) + strides, {"offset": 256, "misaligned": 1}.get(variation, 0)


def _with_other_values(task: GemmTask) -> GemmTask:
    def other(operand: Operand) -> Operand:
        second = None if operand.tensor_scale is None else operand.tensor_scale * 4
        return replace(operand, codes=operand.codes.flip(0, 1), scales=operand.scales * 2, tensor_scale=second)

    return task.with_parts(
        lambda part: GemmPart(other(part.a), other(part.b), None if part.bias is None else part.bias + 1)
    )


def _damage_to(arguments: Arguments, before: dict[str, Tensor]) -> Iterator[Damage]:
    def tensor_in(buffer: Tensor, name: str) -> Tensor:
        tensor = raw_bits(arguments.tensors[name])
        return buffer.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    if "out" in before:
        tensor_in(before["out"], "out").copy_(raw_bits(arguments.tensors["out"]))
    changed = torch.stack([(buffer != before[name]).any() for name, buffer in arguments.buffers.items()]).tolist()
    for name in (name for name, has_changed in zip(arguments.buffers, changed, strict=True) if has_changed):
        if torch.equal(tensor_in(before[name], name), raw_bits(arguments.tensors[name])):
            yield Damage("writes-beyond", f"it writes to memory that lies outside {name}")
        else:
            yield Damage("modifies-input", f"the call changes {name}")
