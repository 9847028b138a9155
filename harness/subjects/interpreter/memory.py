# pyright: reportMissingImports=false
"""Keeps a kernel inside its tensors. The interpreter would read and write this process's own memory beyond them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from triton.runtime import interpreter

from . import OutOfBounds
from .arithmetic import Handle


class Memory:
    """That of the launch in hand. Each method makes a repair from what Triton has."""

    def __init__(self) -> None:
        self._spans: list[tuple[int, int]] | None = None
        """None once the kernel has made a pointer from a number, which may lead anywhere."""

    def noting_arguments(self, copy_to_the_host: Any) -> Any:
        def copy_and_note(*arguments: Any) -> Any:
            positional, by_name = copy_to_the_host(*arguments)
            storages = [tensor.untyped_storage() for tensor in _tensors((*positional, *by_name.values()))]
            self._spans = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]
            return positional, by_name

        return copy_and_note

    def trusting(self, make_a_pointer: Any) -> Any:
        def make_and_trust(*arguments: Any) -> Handle:
            self._spans = None
            return make_a_pointer(*arguments)

        return make_and_trust

    def loading(self, load: Any) -> Any:
        def load_or_give_junk(builder: Any, pointers: Handle, mask: Handle, *others: Any, **keywords: Any) -> Handle:
            """A GPU mostly survives such a read, so it is a fault only if what was read is used."""
            outside = self._outside(pointers, mask)
            if outside is None:
                return load(builder, pointers, mask, *others, **keywords)
            inside = interpreter.TensorHandle(mask.data & ~outside, mask.dtype)
            loaded = load(builder, pointers, inside, *others, **keywords)
            loaded.data.view(f"i{loaded.data.itemsize}")[outside] = -1
            return loaded

        return load_or_give_junk

    def storing(self, store: Any) -> Any:
        def store_or_raise(builder: Any, pointers: Handle, value: Handle, mask: Handle, *others: Any) -> None:
            if self._outside(pointers, mask) is not None:
                raise OutOfBounds
            store(builder, pointers, value, mask, *others)

        return store_or_raise

    def _outside(self, pointers: Handle, mask: Handle) -> np.ndarray | None:
        """Which of the addresses in use lie in none of the tensors. None if all lie in one."""
        if self._spans is None:
            return None
        addresses = pointers.data
        least, greatest = addresses.min(), addresses.max()
        if any(start <= least and greatest < end for start, end in self._spans):
            return None
        outside = np.broadcast_to(mask.data, addresses.shape).astype(bool)
        for start, end in self._spans:
            outside &= (addresses < start) | (addresses >= end)
        return outside if outside.any() else None


def _tensors(argument: Any) -> Iterator[torch.Tensor]:
    """Descriptors and reinterpreted tensors hold theirs as `base`."""
    if isinstance(argument, torch.Tensor):
        yield argument
    elif isinstance(argument, tuple):
        for each in argument:
            yield from _tensors(each)
    elif hasattr(argument, "base"):
        yield from _tensors(argument.base)
