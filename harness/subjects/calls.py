"""Calls a backend's quantizer or decoder. Whatever it does comes back as an `Outcome`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ...backends.base import Backend, RecordedFailure
from ...backends.function import FunctionBackend
from ...backends.native.form import NativeForm
from ...backends.native.shapes import FormError
from ...backends.plugins import Plugin
from ...backends.spec import Quantized, Task
from ...backends.spec.quantized import TENSOR_LEVEL
from ...backends.spec.task import same_operands
from ...cases.variations import WAYS_TO_CALL
from .declarations import kept_for_a_search
from .fake import with_inferred_bits
from .interpreter import interpreting
from .outcome import Failure, Outcome
from .raised import outcome_of

_WIDEST_ROW = 2**15
"""No model has a wider one."""


def device_for(backend: Backend, task: Task) -> str:
    return task.x.device.type if backend.device == "any" else backend.device


def quantize(backend: Backend, task: Task, variation: str | None = None) -> Outcome:
    if task.intermediate:
        task = replace(task, intermediate=None)
    varied = WAYS_TO_CALL[variation] if variation else None
    if varied and varied.needs_gpu and device_for(backend, task) != "cuda":
        return Outcome(refusal="was not tried on CUDA streams and graphs, since it runs on the CPU")

    def perform(own: Task) -> Outcome:
        with torch.random.fork_rng([own.x.device] if own.x.is_cuda else [], enabled=own.seed is not None):
            outputs = varied.perform(backend, own) if varied else [backend.quantize(own)]
        if isinstance(backend, Plugin):
            outputs = [_checked(output, own) for output in outputs]
        if backend.trusted:
            return Outcome(tuple(outputs))
        outputs = [_under_the_given_scales(_detached(output), task) for output in outputs]
        return Outcome(tuple(outputs), modified_input=not same_operands(task, own))

    def may_refuse(error: BaseException) -> bool:
        """Raising on a view, on an empty tensor or on input that has no standard is a policy, and no fault."""
        if (varied and varied.may_refuse) or task.x.numel() == 0 or not task.amax.isfinite():
            return True
        return _refuses_the_shape(backend, task, error)

    outcome = _interpreted(backend, task, partial(_attempt, backend, task, backend.declines, perform, may_refuse))
    if variation or not outcome.outputs or outcome.outputs[0].values is None:  # A varied call is only compared.
        return outcome
    return replace(outcome, outputs=(with_inferred_bits(task, outcome.outputs[0]),))


def dequantize(backend: Backend, task: Task, quantized: Quantized) -> Outcome:
    def perform(own: Task) -> Outcome:
        values = backend.dequantize(own, quantized.map(lambda tensor: tensor.to(own.x.device, copy=True)))
        expected = f"dequantize must return float32 values of shape {tuple(own.x.shape)}"
        if not isinstance(values, torch.Tensor):
            raise FormError(f"{expected}, not {type(values).__name__}")
        if values.dtype != torch.float32 or values.numel() != own.x.numel():
            raise FormError(f"{expected}, not {values.dtype} {tuple(values.shape)}")
        return Outcome(values=values.reshape(own.x.shape))

    may_refuse = partial(_refuses_the_shape, backend, task)
    attempt = partial(_attempt, backend, task, backend.declines_to_decode, perform, may_refuse)
    return _interpreted(backend, task, attempt)


def _interpreted(backend: Backend, task: Task, attempt: Callable[[], Outcome]) -> Outcome:
    outcome, interpretation = interpreting(attempt, repairs=not backend.trusted)  # Our own kernels round by hand there.
    if interpretation and interpretation.declined:
        return needs_a_gpu(task, f"since {interpretation.declined}")
    return replace(outcome, launches=interpretation.launches) if interpretation and not outcome.refusal else outcome


def needs_a_gpu(task: Task, why: str) -> Outcome:
    """An empty tensor leaves nothing untested, and a kernel may well not compile for it on a GPU either."""
    return Outcome(refusal=f"needs a GPU, {why}", needs_gpu=task.x.numel() > 0)


def _attempt(
    backend: Backend,
    task: Task,
    declines: Callable[[Task], str | None],
    perform: Callable[[Task], Outcome],
    may_refuse: Callable[[BaseException], bool],
) -> Outcome:
    device = device_for(backend, task)
    trusted = backend.trusted
    try:
        if reason := declines(task):
            return Outcome(refusal=reason)
        same = trusted and device == task.x.device.type
        outcome = perform(task if same else task.map(lambda tensor: tensor.to(device, copy=True)))
        if device == "cuda" and not trusted:
            torch.cuda.synchronize()  # So that a fault surfaces now, and is not laid on the next backend.
        placed = all(output.codes.device == output.scales.device == task.x.device for output in outcome.outputs)
        return outcome if placed and outcome.outputs and device == task.x.device.type else outcome.to(task.x.device)
    except RecordedFailure as error:
        return Outcome(failure=Failure(error.cause, str(error)))
    except FormError as error:
        hint = _hint_for_the_shape(backend, task)
        return Outcome(failure=Failure("output-form", str(error), hint, returned=kept_for_a_search(error.returned)))
    except (Exception, SystemExit) as error:
        outcome = outcome_of(error, may_refuse, _hint_for_the_shape(backend, task))
        return replace(outcome, needs_gpu=outcome.needs_gpu and task.x.numel() > 0)


def _under_the_given_scales(output: Quantized, task: Task) -> Quantized:
    """Scales that were not returned are read from the backend's copy of the task, which it may have changed."""
    if task.scales is None or not output.native or "scales" in output.native:
        return output
    given = task.scales.reshape(task.scale_shape).to(output.scales.device)
    return replace(output, scales=given).without_idle_rows(task)


def _detached(output: Quantized) -> Quantized:
    """Copies what the backend still has a hold on, since it may write to the same buffers on its next call."""
    held = {tensor.untyped_storage().data_ptr() for tensor in output.native.values()}

    def released(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone() if not held or tensor.untyped_storage().data_ptr() in held else tensor

    own = replace(output, native={}).map(released)
    return replace(own, native=output.native)


def _refuses_the_shape(backend: Backend, task: Task, error: BaseException) -> bool:
    """A user's kernel may insist on a matrix, on whole blocks and on a model's width. An adapter has `limits`."""
    if not isinstance(backend, FunctionBackend):
        return False
    if task.x.ndim != 2 and not task.recipe.experts:
        return isinstance(error, AssertionError | ValueError | IndexError)
    is_unusual = task.grid.ragged or task.grid.columns % 128 != 0 or task.x.shape[-1] > _WIDEST_ROW
    return is_unusual and isinstance(error, AssertionError | ValueError)


def _checked(output: Any, task: Task) -> Quantized:
    """Plugins build `Quantized` themselves, so it may not be canonical."""
    if not isinstance(output, Quantized):
        raise FormError(f"quantize must return a samebits.backends.Quantized, not {type(output).__name__}")
    given = output.fields()
    read = NativeForm().read(given, task)
    for name, expected in read.fields().items():
        tensor = given.get(name)
        if name in (*TENSOR_LEVEL, "zero_points"):
            continue
        if tensor is None or (tensor.dtype, tensor.shape) != (expected.dtype, expected.shape):
            raise FormError(f"{name} must be {expected.dtype} of shape {tuple(expected.shape)}")
    # Nested scales are judged as they decode, whatever the plugin says that they do.
    return replace(read, inverse_scales=output.inverse_scales, padding=output.padding, native={})


def _hint_for_the_shape(backend: Backend, task: Task) -> str:
    if not isinstance(backend, FunctionBackend):
        return ""
    if task.x.ndim != 2 and not task.recipe.experts:
        return "  If it takes only matrices, declare ndim=2."
    if task.grid.ragged:
        block = f"{task.grid.block_rows}x{task.grid.block_columns}"
        return f"  If it takes only whole blocks, declare multiple={block.removeprefix('1x')}."
    return ""
