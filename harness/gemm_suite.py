"""The GEMMs of the pytest suite: for each product, a test of each backend before the judge, and one of each pair."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from pathlib import Path

import pytest

from ..backends.errors import CannotRun, UsageError, choose
from ..backends.gemm.product import Product
from ..backends.gemm.registry import GEMMS, canonical_gemm, load_gemm
from ..backends.machine.hardware import best_device
from ..reports.model import REQUIREMENTS
from ..reports.wording.next_steps import IN_THE_PAIR_SUITE
from .assertions import conclude, executed
from .pair_suite import generate_tests, gpu_of_this_worker
from .run import known_files
from .run.gemm_plan import GemmRequest, make_gemm_plan
from .run.mode import Mode, allowed_causes
from .run.supervisor import Supervisor, supervise
from .subjects.naming import split_specs


@dataclass(frozen=True)
class GemmTest:
    product: Product
    specs: tuple[str, ...]

    @property
    def id(self) -> str:
        return re.sub(r"[^\w.+-]+", "-", "-".join((self.product.slug, *self.specs, "judge")[:3]))


@cache
def gemm_tests(config: pytest.Config) -> list[GemmTest]:
    """There are none where the options choose quantizers' recipes or inputs, and no GEMM's."""
    option = config.option
    asks_for_gemms = option.samebits_gemm or option.samebits_product
    chooses_quantizers = option.samebits_recipe or option.samebits_input or option.samebits_suite
    if not asks_for_gemms and (chooses_quantizers or option.samebits_backend or option.samebits_emulate):
        return []
    try:
        added = split_specs(option.samebits_gemm, canonical_gemm)
        if any(":" in spec for spec in added) and not option.samebits_product:
            raise UsageError("say what the function computes, as in --samebits-product 'bf16 @ int4:block=1x128'")
        backends = {spec: load_gemm(spec) for spec in dict.fromkeys([*GEMMS, *added])}
        backends = {
            spec: each
            for spec, each in backends.items()
            if spec in added or _is_named(config, spec) or not each.ruled_out()
        }
        device = best_device()
        listed = [product for each in backends.values() for product in each.products(device)]
        tests = []
        for product in dict.fromkeys(list(map(Product.parse, option.samebits_product)) or listed):
            able = [spec for spec, each in backends.items() if each.kernel(product, device)]
            tests += [GemmTest(product, specs) for size in (1, 2) for specs in combinations(able, size)]
        return tests
    except UsageError as error:
        pytest.exit(f"samebits: {error}", 2)


def _is_named(config: pytest.Config, spec: str) -> bool:
    """One that -k names is collected even if it cannot run, so that its tests say why."""
    words = re.findall(r"[\w.]+", config.option.keyword.lower())
    return spec in words and "gemm" in words


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "gemm" in metafunc.fixturenames:
        tests = gemm_tests(metafunc.config)
        metafunc.parametrize("gemm", tests, ids=[test.id for test in tests])
    else:
        generate_tests(metafunc)


@pytest.fixture(scope="module")
def samebits_gemm_engine(pytestconfig: pytest.Config) -> Iterator[Supervisor]:
    in_process = pytestconfig.option.samebits_in_process
    with supervise(in_process=in_process, environment=gpu_of_this_worker(), of_gemms=True) as supervisor:
        yield supervisor


def test_gemm_pairs(gemm: GemmTest, samebits_gemm_engine: Supervisor, pytestconfig: pytest.Config) -> None:
    __tracebackhide__ = True
    option = pytestconfig.option
    is_a_pair = len(gemm.specs) == 2
    require = choose(option.samebits_require or "valid", REQUIREMENTS, "requirement")
    mode = Mode(is_a_pair, not is_a_pair, require, allowed_causes(option.samebits_allow), excuses_known=True)
    added = split_specs(option.samebits_gemm, canonical_gemm)
    is_added = not set(added).isdisjoint(gemm.specs)
    request = GemmRequest(
        str(gemm.product.a), str(gemm.product.b), None if is_added else "quick", (), option.samebits_seed
    )
    plan = make_gemm_plan(request, gemm.specs, samebits_gemm_engine.gpu, is_a_survey=False)
    known = known_files.load([Path(path) for path in option.samebits_known], of_gemms=True)
    try:
        run = executed(samebits_gemm_engine, gemm.specs, plan, mode, known)
    except CannotRun as absent:
        if is_added:
            pytest.fail(f"Required backend {absent}", pytrace=False)
        raise
    if is_a_pair and not any(result.is_evidence for result in run.results):
        pytest.skip(run.results[0].reason)
    conclude(run, spelling=IN_THE_PAIR_SUITE)
