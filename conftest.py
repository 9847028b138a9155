"""pytest's entry for a checkout. The pair suite's options come from the installed plugin."""

import pytest

try:
    import samebits.harness.pytest_plugin  # noqa: F401
except ImportError:
    pytest.exit("samebits is not installed in this environment: run make setup, or pip install -e .", 2)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu"):
        from samebits.backends.machine.hardware import HOPPER, capability, missing_gpu

        if reason := missing_gpu(HOPPER):
            pytest.skip(reason)
        if item.get_closest_marker("hopper") and capability() != HOPPER:
            pytest.skip("needs a Hopper GPU")
