"""What adapters do on hardware, and with versions, that this machine does not have."""

import inspect
import platform
import sys
from contextlib import nullcontext
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch
from support import backend, linux_only, task

from samebits.backends import Recipe, reference, registry
from samebits.backends.adapters import paddle, torchao
from samebits.backends.machine import hardware, library, nvrtc
from samebits.backends.machine.environment import describe_environment
from samebits.harness.subjects import calls
from samebits.harness.trials.session import Session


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
@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64") or sys.version_info >= (3, 14),
    reason="requirements-slow.txt has Paddle only where its wheel is published",
)
@pytest.mark.slow
def test_paddles_cpu_wheel_takes_the_adapters_call(case):
    """Its wrapper answers empty input itself. That checks the signature and the tensors' way in, not the kernel."""
    from paddle.incubate.nn import functional

    assert list(inspect.signature(functional.fused_transpose_split_quant).parameters) == [
        "x",
        "input_scales",
        "tokens_per_expert",
        "pow_2_scales",
    ]
    given = task("fp8-experts", case)
    output, expected = paddle.Paddle().quantize(given), reference.quantize(given, {})
    assert (output.codes.shape, output.scales.shape) == (expected.codes.shape, expected.scales.shape)


def test_an_amd_gpu_does_not_pass_for_hopper_or_blackwell(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (12, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Radeon")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(gcnArchName="gfx1201:xnack-"))
    monkeypatch.setattr(hardware, "has_gpu", lambda: True)
    monkeypatch.setattr(hardware, "capability", hardware.capability.__wrapped__)
    assert hardware.missing_gpu() is None and hardware.best_device() == "cuda"
    for least in (hardware.ADA, hardware.HOPPER, hardware.BLACKWELL):
        assert hardware.missing_gpu(least).endswith("this machine has Radeon (gfx1201)")


@linux_only
def test_a_gpu_that_nvrtc_does_not_know_gets_the_torch_forms_and_a_note(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(nvrtc, "missing_gpu", lambda least: None)
    monkeypatch.setattr(nvrtc, "capability", lambda: (99, 0))
    monkeypatch.setattr(nvrtc, "kernel", nvrtc.kernel.__wrapped__)
    monkeypatch.setattr(nvrtc, "availability", nvrtc.availability.__wrapped__)
    on_a_gpu = SimpleNamespace(is_cuda=True, numel=lambda: 1, is_contiguous=lambda: True, data_ptr=lambda: 0)
    (note,) = Session(nullcontext, "cuda").notes()
    assert not nvrtc.accelerates(on_a_gpu) and "plain torch" in note and "sm_990a" in note


def test_an_adapter_is_asked_about_the_view_that_it_would_get(monkeypatch):
    monkeypatch.setattr(hardware, "capability", lambda: hardware.BLACKWELL)
    adapter = registry.load("flashinfer")
    adapter.device = "cpu"
    outcome = calls.quantize(adapter, task("nvfp4", "normal/128x128/bf16/0"), "transposed")
    assert outcome.refusal == "quantizes a column-major matrix along its other axis"


@pytest.mark.parametrize("prefix", ["FLASHINFER", "TRTLLM"])
def test_the_switch_for_flashinfers_fast_math_is_recorded_and_changes_its_dialect(prefix, monkeypatch):
    adapter, recipe = registry.load("flashinfer"), Recipe.parse("nvfp4")
    assert "rcp~" in adapter.dialect(recipe, "cuda")["element-order"]
    monkeypatch.setenv(f"{prefix}_DISABLE_FP4_QUANT_FAST_MATH", "1")
    assert describe_environment(registry.library_variables())[f"{prefix}_DISABLE_FP4_QUANT_FAST_MATH"] == "1"
    assert "rcp~" not in adapter.dialect(recipe, "cuda")["element-order"]


def test_an_old_release_is_refused_unless_any_version_is_asked_for(monkeypatch):
    backend("torchao")
    monkeypatch.setattr(metadata, "version", lambda name: "0.12.0")
    assert "too old: needs 0.18, or the option version=any" in registry.load("torchao").availability().reason
    assert registry.load("torchao,version=any").availability().reason is None
    assert registry.load("torchao").availability().reason


def test_torchao_without_triton_declines_only_its_fp8_blocks(monkeypatch):
    monkeypatch.setattr(torchao, "import_error", lambda module: library.import_error("no_such_module"))
    declines = registry.load("torchao").declines
    assert "pip install triton" in declines(task("fp8", "normal/128x128/bf16/0"))
    assert declines(task("fp8:block=tensor", "normal/128x128/bf16/0")) is None
