"""A GEMM in a session. Whatever a call of it does comes back as an outcome."""

import time
from collections import Counter, defaultdict
from contextlib import chdir
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from torch import Tensor

from ...backends.gemm.function import FunctionGemm
from ...backends.gemm.kernel import Gemm, GemmKernel
from ...backends.gemm.product import Product
from ...backends.gemm.task import GemmTask
from ...backends.machine.hardware import has_gpu
from ...backends.native.shapes import FormError
from ...cases.variations import VIEWS
from ..subjects.interpreter import INTERPRETER_REMARK, NO_LAUNCH_REMARK, OutOfBounds, interpreting
from ..subjects.interpreter.wrappers import TAKES_ANOTHER_PATH, keeps_a_kernel_for_a_gpu
from ..subjects.outcome import Failure, Outcome
from ..subjects.raised import is_a_failed_build, outcome_of
from ..subjects.subject import UNRESTRICTED
from ..subjects.worker import Callee, Watch
from .pace import GemmPace
from .ways import PLAIN, Damage, Invocation, Way

_TILE = 128


@dataclass(frozen=True, eq=False)
class GemmOutcome(Outcome):
    results: tuple[Tensor, ...] = ()
    """Each is M by N."""
    damage: Damage | None = None

    @staticmethod
    def without_a_result(outcome: Outcome) -> "GemmOutcome":
        return GemmOutcome(refusal=outcome.refusal, failure=outcome.failure, needs_gpu=outcome.needs_gpu)


class GemmSubject:
    def __init__(self, backend: Gemm, device: str, watch: Watch) -> None:
        self.backend = backend
        self.name = backend.name
        self.device = device if backend.device == "any" else backend.device
        self.restriction = UNRESTRICTED
        self.paces: defaultdict[Product, GemmPace] = defaultdict(GemmPace)
        self._watch = watch
        self._folder = Path.cwd()
        self._kernels: dict[Product, GemmKernel | None] = {}
        self._launches: Counter[Product] = Counter()
        """In Triton's interpreter, if that is in use."""

    def offered(self, product: Product) -> GemmKernel | None:
        if product not in self._kernels:
            self._kernels[product] = self.backend.kernel(product, self.device)
        return self._kernels[product]

    def kernel(self, product: Product) -> GemmKernel:
        kernel = self.offered(product)
        assert kernel, "only what it offers is put to it"
        return kernel

    def remarks(self, product: Product) -> tuple[str, ...]:
        if self._launches[product]:
            return (f"{self.name} {INTERPRETER_REMARK}",)
        is_a_function = isinstance(self.backend, FunctionGemm)
        return (f"{self.name} {NO_LAUNCH_REMARK}",) if product in self._launches and is_a_function else ()

    def call(self, task: GemmTask, way: Way = PLAIN) -> GemmOutcome:
        if self.restriction.instead:
            return GemmOutcome.without_a_result(self.restriction.instead)
        with self._watch(Callee(self.name)):
            return self._interpreted(task, way)

    def experiment(self, task: GemmTask, way: Way = PLAIN) -> Tensor | None:
        """The result of a call that diagnosis makes up. If it takes the worker down, that is not the case's fault."""
        if self.restriction.instead or self.restriction.no_experiments:
            return None
        with self._watch(Callee(self.name, in_experiment=True)):
            return next(iter(self._interpreted(task, way).results), None)

    def _interpreted(self, task: GemmTask, way: Way) -> GemmOutcome:
        start = time.perf_counter()
        with chdir(self._folder):  # It may change the folder, and the run's own paths still hold.
            outcome, interpretation = interpreting(partial(self._attempt, task, way), repairs=True)
            self._folder = Path.cwd()
        if outcome.results:
            self.paces[task.product].record(task.shape, time.perf_counter() - start)
        if interpretation is None:
            return outcome
        if interpretation.declined:
            return GemmOutcome(refusal=f"needs a GPU, since {interpretation.declined}", needs_gpu=True)
        self._launches[task.product] += interpretation.launches
        if outcome.results and not self._launches[task.product] and self._keeps_a_kernel:
            return GemmOutcome(refusal=f"needs a GPU, {TAKES_ANOTHER_PATH}", needs_gpu=True)
        return outcome

    @cached_property
    def _keeps_a_kernel(self) -> bool:
        """With `device=cpu`, its user has asked for the other path."""
        backend = self.backend
        if not isinstance(backend, FunctionGemm) or backend.device == "cpu" or has_gpu():
            return False
        return keeps_a_kernel_for_a_gpu(backend.function)

    def _attempt(self, task: GemmTask, way: Way) -> GemmOutcome:
        invocation = Invocation(self.kernel(task.product), task, self.device, way)
        try:
            return GemmOutcome(results=tuple(invocation.results()), damage=invocation.damage)
        except FormError as error:
            return GemmOutcome(failure=Failure("output-form", str(error)))
        except (Exception, SystemExit) as error:
            is_users = isinstance(self.backend, FunctionGemm)
            hint = "  If it takes only some shapes, declare that, as in multiple=MxNxK." if is_users else ""
            outcome = outcome_of(error, partial(self._may_refuse, task, way), hint)
            return GemmOutcome.without_a_result(outcome)

    def _may_refuse(self, task: GemmTask, way: Way, error: BaseException) -> bool:
        """A user's kernel may insist on whole tiles. An adapter declares its multiples, so it has no such excuse."""
        if isinstance(error, OutOfBounds):
            return False
        if way.variation in VIEWS:
            return True
        if not isinstance(self.backend, FunctionGemm):
            return False
        _, n, k = task.shape
        if n % _TILE or k % _TILE:
            return True
        rows = (task.capacity,) if task.product.experts == "masked" else (part.a.rows for part in task.parts)
        is_unusual = any(each % _TILE for each in rows) or n % (2 * _TILE) or k % (2 * _TILE)
        return bool(is_unusual) and isinstance(error, AssertionError | ValueError) and not is_a_failed_build(error)
