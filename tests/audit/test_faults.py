"""Faults planted in real producers' checkpoints are found, in the module that has them and in no other."""

import math
import shutil
from pathlib import Path

import pytest
import torch
from planting import change, drop, put, swapped_nibbles, unquantized
from producers import findings, json_of, tensors_of

from samebits.backends.native.layouts import SCALE_LAYOUTS
from samebits.harness.audit.run import AuditRequest, audit

MODELOPT = "llama modelopt NVFP4_DEFAULT"
EXPERTS = "mixtral modelopt NVFP4_DEFAULT"
SMOOTHED = "llama modelopt INT8_SMOOTHQUANT"
NVFP4 = "llama compressed_tensors NVFP4"
MXFP4 = "llama compressed_tensors MXFP4A16"
FP8 = "llama compressed_tensors FP8"
INT4 = "llama compressed_tensors W4A16"
MINMAX = "llama compressed_tensors W4A16_ASYM"
INT8 = "llama compressed_tensors W8A8"
NF4 = "llama bitsandbytes nf4"
DEEPSEEK = "llama deepseek"
GPT_OSS = "gpt-oss gpt_oss"

DOWN = "model.layers.1.mlp.down_proj"
MODULES = {EXPERTS: "model.layers.1.block_sparse_moe.experts.2.w2", GPT_OSS: "model.layers.1.mlp.experts.down_proj"}

pytestmark = [pytest.mark.xdist_group("audit"), pytest.mark.filterwarnings("ignore")]


def rename(role, new):
    return lambda tensors, prefix: tensors.update({prefix + new: tensors.pop(prefix + role)})


def add(role, tensor):
    return lambda tensors, prefix: tensors.update({prefix + role: tensor})


def from_the_layer_before(tensors, prefix):
    tensors |= {name: tensors[name.replace(".1.", ".0.")] for name in tensors if name.startswith(prefix)}


def swizzled(scales):
    return SCALE_LAYOUTS["128x4"].arrange(scales).view(len(scales), -1)


def planted(shelf, name, plant):
    folder = Path(shutil.copytree(shelf[name], "checkpoint"))
    module = MODULES.get(name, DOWN)
    with tensors_of(folder) as tensors:
        plant(tensors, module + ("_" if name == GPT_OSS else "."))
    return folder, module


# Those that start with a project's name are public reports.
ALONE = {
    "vllm-omni-4025": (MODELOPT, put("weight_scale", 0x7F), "non-finite-scale"),
    "compressed-tensors-832": (INT4, put("weight_scale", math.inf), "non-finite-scale"),
    "vllm-45212": (EXPERTS, drop("input_scale"), "missing-input-scale"),
    "vllm-42601": (MODELOPT, put("input_scale", 1e-40), "unusable-input-scale"),
    "sglang-23625": (NVFP4, drop("input_global_scale"), "missing-input-scale"),
    "tensorrt-llm-16447": (NVFP4, put("weight_global_scale", 0), "unusable-global-scale"),
    "tensorrt-llm-16447-input": (NVFP4, put("input_global_scale", 0), "unusable-input-scale"),
    "vllm-52501": (MODELOPT, unquantized, "targeted-yet-unquantized"),
    "vllm-54556": (DEEPSEEK, rename("weight_scale_inv", "weight_scale"), "missing-tensor"),
    "vllm-51419": (MXFP4, lambda t, p: t.update({p + "weight_scale": t[p + "weight_scale"].float()}), "wrong-dtype"),
    "unsloth-10276": (NF4, drop("weight."), "missing-tensor"),
    "nan-code": (FP8, put("weight", 0xFF), "non-finite-weight"),
    "nan-bias": (GPT_OSS, put("bias", math.nan), "non-finite-weight"),
    "byte-255": (GPT_OSS, put("scales", 255), "non-finite-scale"),
    "negative-scale": (MODELOPT, put("weight_scale", 0xC0), "negative-scale"),
    "zero-scale": (INT8, put("weight_scale", 0), "vanished-scale"),
    "a-row-short": (FP8, change("weight", lambda codes: codes[1:]), "wrong-shape"),
    "fewer-scales": (NVFP4, change("weight_scale", lambda scales: scales[:, 1:]), "wrong-shape"),
    "padded-scales": (INT4, change("weight_scale", swizzled), "swizzled-scales"),
    "turned-scales": (DEEPSEEK, change("weight_scale_inv", lambda scales: scales.T), "transposed-scales"),
    "no-zero-points": (MINMAX, drop("weight_zero_point"), "missing-tensor"),
    "no-module": (INT8, drop(""), "missing-tensor"),
    "no-part-of-an-expert": (EXPERTS, drop(""), "missing-tensor"),
    "other-codebook": (NF4, put("weight.quant_map", 0.5), "damaged-state"),
    "unknown-tensor": (MODELOPT, add("weight_offset", torch.zeros(4)), "not-understood"),
    "swizzled": (NVFP4, change("weight_scale", swizzled), "swizzled-scales"),
    "transposed": (MXFP4, change("weight_scale", lambda s: s.T.reshape(s.shape)), "transposed-scales"),
    "inverted": (MINMAX, change("weight_scale", torch.reciprocal), "inverse-scales"),
    "twos-complement": (INT4, change("weight_packed", lambda codes: codes ^ -0x77777778), "unsigned-codes"),
    "zero-point-off-by-one": (MINMAX, change("weight_zero_point", lambda z: z - 0x11111111), "stored-zero-point"),
    "never-written": (INT4, put("weight_packed", -0x77777778, slice(None)), "zeroed-codes"),
}

# These models are untrained, so their weights bear few marks.
AGAINST_THE_ORIGINAL = {
    "nibbles": (MODELOPT, change("weight", swapped_nibbles), "nibble-order"),
    "nibbles-in-words": (INT4, change("weight_packed", swapped_nibbles), "nibble-order"),
    "nibbles-of-a-codebook": (NF4, change("weight", swapped_nibbles), "nibble-order"),
    "nibbles-of-a-stack": (GPT_OSS, change("blocks", swapped_nibbles), "nibble-order"),
    "exponent-bias": (MXFP4, change("weight_scale", lambda scales: scales + 1), "scale-bias"),
    "other-global-scale": (MODELOPT, change("weight_scale_2", lambda scale: scale * 1.25), "constant-factor"),
    "other-rows-scales": (INT8, change("weight_scale", lambda scales: scales.flip(0)), "wrong-scales"),
    "one-byte": (EXPERTS, put("weight", 0x77, 5000), "damaged-blocks"),
    "a-run-of-zeros": (DEEPSEEK, put("weight", 0, slice(4096, 4200)), "damaged-blocks"),
    "another-layer": (NF4, from_the_layer_before, "swapped-modules"),
    "another-layer-when-smoothed": (SMOOTHED, from_the_layer_before, "swapped-modules"),
}


@pytest.mark.parametrize("fault", ALONE)
def test_a_fault_shows_in_the_file_alone(shelf, fault):
    name, plant, cause = ALONE[fault]
    folder, module = planted(shelf, name, plant)
    assert findings(folder) == (1, {(module, cause)})
    assert (module, cause) in findings(folder, shelf[name.split()[0]])[1]


@pytest.mark.parametrize("fault", AGAINST_THE_ORIGINAL)
def test_a_fault_shows_only_against_the_original(shelf, fault):
    name, plant, cause = AGAINST_THE_ORIGINAL[fault]
    folder, module = planted(shelf, name, plant)
    assert findings(folder) == (0, set())
    assert findings(folder, shelf[name.split()[0]]) == (1, {(module, cause)})


@pytest.mark.parametrize(("name", "role"), [(MODELOPT, "weight_scale_2"), (NVFP4, "weight_global_scale")])
def test_an_inverted_global_scale_is_wrong_alone_and_named_against_the_original(shelf, name, role):
    folder, module = planted(shelf, name, change(role, torch.reciprocal))
    assert findings(folder) == (1, {(module, "implausible-scale")})
    assert findings(folder, shelf["llama"]) == (1, {(module, "implausible-scale"), (module, "inverse-scales")})


@pytest.mark.parametrize(
    ("name", "parent", "group", "spelt"),
    [
        (MODELOPT, "model.layers.1.mlp", ("gate_proj", "up_proj"), None),
        (EXPERTS, "model.layers.0.block_sparse_moe.experts.3", ("w1", "w3"), None),
        (MODELOPT, "model.layers.1.self_attn", ("q_proj", "k_proj", "v_proj"), ("to_q", "to_k", "to_v")),
    ],
    ids=["vllm-47515", "tensorrt-llm-14199", "auto-round-2379"],
)
def test_unequal_global_scales_in_a_fused_group_are_a_warning(shelf, name, parent, group, spelt):
    folder = Path(shutil.copytree(shelf[name], "checkpoint"))
    with tensors_of(folder) as tensors:
        tensors[f"{parent}.{group[0]}.weight_scale_2"] *= 1.25
        for old, new in zip(group, spelt or (), strict=False):
            for key in [key for key in tensors if old in key]:
                tensors[key.replace(old, new)] = tensors.pop(key)
    if spelt:  # These are the names of a diffusion model.
        with json_of(folder / "config.json") as config:
            config.update(model_type="flux", architectures=["FluxTransformer2DModel"])
    assert findings(folder) == (0, {(f"{parent}.{member}", "unequal-global-scales") for member in spelt or group})
    assert audit(AuditRequest(folder, strict=True)).exit_code == 1


@pytest.mark.parametrize(
    ("name", "file", "exclusions", "found"),
    [
        (NVFP4, "config.json", [], (1, {("lm_head", "targeted-yet-unquantized")})),
        (NVFP4, "config.json", ["lm_head", "re:.*1.mlp.down"], (1, {(DOWN, "excluded-yet-quantized")})),
        (MODELOPT, "config.json", [], (1, {("lm_head", "targeted-yet-unquantized")})),
        (MODELOPT, "hf_quant_config.json", [], (1, {("lm_head", "targeted-yet-unquantized")})),
        (MODELOPT, "hf_quant_config.json", ["lm_head", "*.1.mlp.down*"], (1, {(DOWN, "excluded-yet-quantized")})),
        (MODELOPT, "hf_quant_config.json", ["lm_head", "1.mlp.down"], (1, {(DOWN, "ambiguous-exclusion")})),
    ],
)
def test_the_exclusions_are_held_against_the_tensors(shelf, name, file, exclusions, found):
    folder = Path(shutil.copytree(shelf[name], "checkpoint"))
    section, key = ("quantization_config", "ignore") if file == "config.json" else ("quantization", "exclude_modules")
    with json_of(folder / file) as config:
        config[section][key] = exclusions
    assert findings(folder) == found


def test_the_scales_of_the_cache_are_judged_too(shelf):
    folder, module = planted(shelf, FP8, add("k_scale", torch.tensor(math.nan)))
    lacking = (module.replace(".1.", ".0."), "missing-input-scale")
    assert findings(folder) == (1, {(module, "unusable-input-scale"), lacking})


@pytest.mark.parametrize("absent", ["model.layers.1", "model.layers.0.block_sparse_moe.experts.3"])
def test_a_layer_or_an_expert_that_is_absent_is_named(shelf, absent):
    folder = Path(shutil.copytree(shelf[EXPERTS], "checkpoint"))
    with tensors_of(folder) as tensors:
        drop("")(tensors, f"{absent}.")
    assert findings(folder) == (1, {(absent, "missing-tensor")})


def test_error_compensation_is_described_and_not_accused(shelf):
    """As GPTQ does, each column's error is passed on to the next, under the producer's own scales."""
    folder = Path(shutil.copytree(shelf[INT8], "checkpoint"))
    with tensors_of(shutil.copytree(shelf["llama"], Path("original"))) as original, tensors_of(folder) as tensors:
        scaled = original[f"{DOWN}.weight"].float() / tensors[f"{DOWN}.weight_scale"].float()
        sums = scaled.cumsum(dim=1).round()
        tensors[f"{DOWN}.weight"] = sums.diff(prepend=torch.zeros(256, 1)).clamp(-128, 127).to(torch.int8)
    (result,) = audit(AuditRequest(folder, shelf["llama"], [DOWN])).results
    assert (result.causes, result.module.step) == ((), "close")
