"""pytest's entry for a checkout. The pair suite's options come from the installed plugin."""

import pytest

try:
    import samebits.harness.pytest_plugin  # noqa: F401
except ImportError:
    pytest.exit("samebits is not installed in this environment: run make setup, or pip install -e .", 2)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """`make test` holds each quantizer against the reference, and leaves other pairs and GEMMs to `make test-slow`."""
    for item in items:
        if item.name.startswith("test_backend_pairs[") and "-reference-" not in item.name:
            item.add_marker(pytest.mark.slow)
        if item.name.startswith("test_gemm_pairs["):
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu"):
        from samebits.backends.machine.hardware import HOPPER, capability, missing_gpu

        if reason := missing_gpu(HOPPER):
            pytest.skip(reason)
        if item.get_closest_marker("hopper") and capability() != HOPPER:
            pytest.skip("needs a Hopper GPU")
