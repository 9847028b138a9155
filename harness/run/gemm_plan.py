"""From what the user asked of `samebits gemm` to a list of cases."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...backends.errors import UsageError, choose
from ...backends.gemm.product import Product
from ...backends.gemm.registry import load_gemm
from ...backends.registry import is_function
from ...cases.gemm.suites import GEMM_SUITES, gemm_cases, select_gemm_cases
from .plan import Item, Plan


@dataclass(frozen=True)
class GemmRequest:
    """The options that choose products and cases."""

    a: str | None = None
    b: str | None = None
    suite: str | None = None
    cases: Sequence[str] = ()
    seed: int = 0

    def products(self, specs: Sequence[str], gpu: bool, in_common: bool) -> list[Product]:
        """Unless one is named, those that the libraries list: all of them, or with `in_common` those that all offer."""
        device = "cuda" if gpu else "cpu"
        if self.a and self.b:
            product = Product.of(self.a, self.b)
            for spec in specs if in_common else ():
                _refuse_unless_offered(spec, product, device)
            return [product]
        if self.a or self.b or any(is_function(spec.partition(",")[0]) for spec in specs):
            raise UsageError("say how both operands are held, as in --a bf16 --b int4:block=1x128")
        backends = [load_gemm(spec) for spec in specs]
        listed = dict.fromkeys(product for backend in backends for product in backend.products(device))
        shared = [product for product in listed if all(backend.kernel(product, device) for backend in backends)]
        if in_common and not shared and not any(backend.ruled_out() for backend in backends):
            raise UsageError(f"{' and '.join(specs)} have no product in common on this machine")
        return shared if in_common and shared else list(listed)


def _refuse_unless_offered(spec: str, product: Product, device: str) -> None:
    if is_function(spec.partition(",")[0]):
        return
    backend = load_gemm(spec)
    if not backend.ruled_out() and not backend.kernel(product, device):
        offered = "; ".join(map(str, backend.products(device)))
        raise UsageError(f"{backend.name} does not offer {product} on this machine. It has: {offered}")


def make_gemm_plan(request: GemmRequest, specs: Sequence[str], gpu: bool, is_a_survey: bool) -> Plan[Product]:
    suite = (
        choose(request.suite, GEMM_SUITES, "GEMM suite") if request.suite else "quick" if is_a_survey else "thorough"
    )
    plan = Plan[Product](seed=request.seed)
    paced = not request.suite and not request.cases
    for product in request.products(specs, gpu, in_common=not is_a_survey):
        cases = gemm_cases(product, suite, request.seed, gpu)
        if request.cases:
            cases = select_gemm_cases(cases, request.cases, request.seed)
        plan.items += [Item(product, case, variation=variation, paced=paced) for case, variation in cases]
    if not plan.items:
        raise UsageError("these families have no case for these operands")
    if request.a:
        plan.wanted = {str(product): [str(product)] for product in plan.recipes}
    return plan
