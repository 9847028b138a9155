"""What the adapters of libraries' GEMMs share.

An adapter is a table of kernels. Each is a function like a user's, which imports what it needs and uses nothing of
ours, so its source doubles as a standalone reproducer.
"""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

from ...errors import choose, one_line, parse_options
from ...machine.hardware import missing_gpu
from ...machine.library import Availability, Library
from ..kernel import Gemm, GemmKernel
from ..product import Product


class LibraryGemm(Gemm):
    library: Library
    capability: tuple[int, int] | None = None
    """The least compute capability on which its GPU kernels run."""
    options: tuple[str, ...] = ()
    """Its constructor's arguments, which follow its name on the command line."""
    helpers: tuple[Callable[..., Any], ...] = ()
    """Self-contained functions that its kernels use, and that a standalone script therefore needs too."""
    note = ""
    """For the manual: which entry points it calls."""

    @classmethod
    def with_options(cls, options: str) -> Self:
        given = parse_options(options, (*cls.options, "version"), cls.name)
        version = choose(given.pop("version", "supported"), ("supported", "any"), f"{cls.name} version")
        adapter = cls(**given)
        if version == "any":
            adapter.library = adapter.library.of_any_version()
        return adapter

    @abstractmethod
    def kernels(self) -> Sequence[GemmKernel]: ...

    def load(self) -> None:
        """For a library that is loaded in another way than by an import of its `module`."""

    def availability(self) -> Availability:
        found = self.library.availability(self._wrong_hardware())
        try:
            if found.reason is None:
                self.load()
        except Exception as error:
            return self.library.broken(found.version, one_line(error))
        return found

    def ruled_out(self) -> str | None:
        return replace(self.library, module=None).availability(self._wrong_hardware()).reason

    def kernel(self, product: Product, device: str) -> GemmKernel | None:
        for kernel in self._kernels_on(device):
            listed = map(Product.parse, kernel.products)
            follows_the_rule = kernel.takes_x or kernel.derives_scales
            if product in listed if follows_the_rule else any(map(product.is_stored_as, listed)):
                return kernel
        return None

    def products(self, device: str) -> list[Product]:
        return [Product.parse(text) for kernel in self._kernels_on(device) for text in kernel.products]

    def source(self, kernel: GemmKernel) -> str:
        functions = "\n\n".join(map(inspect.getsource, (*self.helpers, kernel.function)))
        return f"{functions}\n\ngemm = {kernel.function.__name__}\n"

    def _kernels_on(self, device: str) -> list[GemmKernel]:
        own = device if self.device == "any" else self.device
        return [kernel for kernel in self.kernels() if kernel.device in ("any", own)]

    def _wrong_hardware(self) -> str | None:
        return missing_gpu(self.capability) if self.device == "cuda" else None
