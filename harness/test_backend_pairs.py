"""Run it with `pytest --pyargs samebits.harness`, or with plain `pytest` in a checkout.

In a checkout pytest imports this file under another package name, so it holds nothing but an absolute import.
"""

from samebits.harness.pair_suite import (
    pytest_generate_tests,
    samebits_engine,
    test_backend_can_run,
    test_backend_pairs,
    test_known_difference_still_shows,
)

__all__ = [
    "pytest_generate_tests",
    "samebits_engine",
    "test_backend_can_run",
    "test_backend_pairs",
    "test_known_difference_still_shows",
]
