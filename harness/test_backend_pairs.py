"""Run it with `pytest --pyargs samebits.harness`, or with plain `pytest` in a checkout.

In a checkout pytest imports this file under another package name, so it holds nothing but absolute imports.
"""

from samebits.harness.gemm_suite import pytest_generate_tests, samebits_gemm_engine, test_gemm_pairs
from samebits.harness.pair_suite import (
    samebits_engine,
    test_backend_can_run,
    test_backend_pairs,
    test_known_difference_still_shows,
)

__all__ = [
    "pytest_generate_tests",
    "samebits_engine",
    "samebits_gemm_engine",
    "test_backend_can_run",
    "test_backend_pairs",
    "test_gemm_pairs",
    "test_known_difference_still_shows",
]
