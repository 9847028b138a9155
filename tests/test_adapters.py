"""Adapters that no hardware here can run."""

import inspect

import pytest
from support import task

from samebits.backends import hardware, reference, registry
from samebits.backends.adapters import paddle


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("transformer_engine", "mxfp8:rule=rceil"),
        ("transformer_engine", "nvfp4"),
        ("flashinfer", "nvfp4"),
        ("flashinfer", "mxfp4:rule=rceil"),
    ],
)
def test_blackwell_kernels_are_gated_on_compute_capability(name, recipe, monkeypatch):
    given = task(recipe, "normal/128x128/bf16/0")
    monkeypatch.setattr(hardware, "describe", lambda: "another GPU")
    monkeypatch.setattr(hardware, "capability", lambda: (9, 0))
    assert "needs a Blackwell GPU" in registry.load(name).declines(given)
    monkeypatch.setattr(hardware, "capability", lambda: (10, 0))
    assert registry.load(name).declines(given) is None


@pytest.mark.parametrize("case", ["normal/0x128/bf16/0/tokens=0+0", "normal/384x0/e4m3/0/tokens=1+2"])
def test_paddles_cpu_wheel_takes_the_adapters_call(case):
    """Its wrapper answers empty input itself. That checks the signature and the tensors' way in, not the kernel."""
    functional = pytest.importorskip("paddle.incubate.nn.functional")
    assert list(inspect.signature(functional.fused_transpose_split_quant).parameters) == [
        "x",
        "input_scales",
        "tokens_per_expert",
        "pow_2_scales",
    ]
    given = task("fp8-experts", case)
    output, expected = paddle.Paddle().quantize(given), reference.quantize(given, {})
    assert (output.codes.shape, output.scales.shape) == (expected.codes.shape, expected.scales.shape)
