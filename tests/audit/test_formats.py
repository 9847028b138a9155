"""MLX's affine mode, torchao, LLM.int8() and narrow compressed-tensors, from their own producers."""

import json
import math

import pytest
import torch
from planting import change, drop, put, random_bytes, reordered, swapped_nibbles, unquantized, zeroed
from producers import causes, findings, json_of, load, mlx, tensors_of
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import assert_usage_error, samebits

from samebits.harness.audit.checkpoint import Checkpoint
from samebits.harness.audit.run import AuditRequest, audit

MLX = "llama mlx 4"
LLM_INT8 = "llama llm_int8"
TORCHAO = "llama torchao int4"
SWIZZLED = "llama torchao nvfp4"
THREE_BITS = "llama compressed_tensors W3A16_ASYM"
DOWN = "model.layers.1.mlp.down_proj"
AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)

# Each with its format, and how many modules have it.
SOUND = {
    **{f"llama mlx {bits}": (f"int{bits} 1x64 with offsets", 16) for bits in (2, 3, 4, 5, 6, 8)},
    LLM_INT8: ("int8 row", 14),
    "gpt2 llm_int8": ("int8 row", 8),
    "llama torchao int8": ("int8 row", 14),
    TORCHAO: ("int4 1x32", 14),
    "llama torchao int3": ("int3 1x32 with zero points", 14),
    "llama torchao fp8": ("fp8 row", 14),
    "mixtral torchao experts": ("fp8 row", 4),
    "llama torchao mxfp8": ("mxfp8", 14),
    SWIZZLED: ("nvfp4", 14),
    "llama compressed_tensors W2A16": ("int2 1x128", 14),
    "llama compressed_tensors W2A16_ASYM": ("int2 1x128 with zero points", 14),
    "llama compressed_tensors W3A16": ("int3 1x128", 14),
    THREE_BITS: ("int3 1x128 with zero points", 14),
}

pytestmark = [pytest.mark.xdist_group("audit"), pytest.mark.filterwarnings("ignore")]


def decoded(folder):
    (weight,) = Checkpoint(folder).matrices(DOWN)
    return torch.cat([weight.values(rows) for rows in weight.runs(1)])


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_checkpoint_passes_with_and_without_its_original(shelf, name):
    assert findings(shelf[name]) == findings(shelf[name], shelf[name.split()[0]]) == (0, set())
    formats = [result.module.scheme for result in audit(AuditRequest(shelf[name])).results if result.module.scheme]
    label, count = SOUND[name]
    assert formats == [label] * count


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_affine_values_are_those_that_mlx_decodes(shelf, bits):
    folder = shelf[f"llama mlx {bits}"]
    import mlx.core as mx

    tensors = mx.load(str(folder / "model.safetensors"))
    scales, biases = (tensors[f"{DOWN}.{role}"].astype(mx.float32) for role in ("scales", "biases"))
    theirs = mx.dequantize(tensors[f"{DOWN}.weight"], scales, biases, 64, bits)
    assert torch.equal(decoded(folder), torch.tensor(theirs.tolist()))


@pytest.mark.parametrize("scheme", ["int3", "mxfp8", "nvfp4"])
def test_values_are_those_that_torchao_decodes(shelf, scheme):
    folder = shelf[f"llama torchao {scheme}"]
    weight = load(folder).get_submodule(DOWN).weight
    if scheme == "nvfp4":  # It multiplies the two scales first, which moves the last bits of float32.
        assert torch.allclose(decoded(folder), weight.dequantize(torch.float32), rtol=2**-22, atol=0)
    else:
        assert torch.equal(decoded(folder).bfloat16(), weight.dequantize())


def test_codes_that_earlier_releases_of_compressed_tensors_kept_within_words_are_read(shelf):
    """Ten codes of 3 bits filled a word, with two bits left over."""
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    def by_tens(codes):
        tens = torch.nn.functional.pad(codes.int() + 4, (0, -codes.shape[1] % 10)).unflatten(1, (-1, 10))
        return (tens << 3 * torch.arange(10)).sum(dim=2).int()

    folder = shelf.copy_of(THREE_BITS)
    with tensors_of(folder) as tensors:
        codes, points = f"{DOWN}.weight_packed", f"{DOWN}.weight_zero_point"
        tensors[codes] = by_tens(unpack_from_int32(tensors[codes], 3, (256, 384)))
        tensors[points] = by_tens(unpack_from_int32(tensors[points], 3, (256, 3), packed_dim=0).T).T
    assert torch.equal(decoded(folder), decoded(shelf[THREE_BITS]))
    assert findings(folder, shelf["llama"]) == (0, set())


ALONE = {
    "mlx-nan-bias": (MLX, put("biases", math.nan), "non-finite-weight"),
    "mlx-huge-bias": (MLX, put("biases", 1e9), "implausible-scale"),
    "mlx-no-biases": (MLX, drop("biases"), "missing-tensor"),
    "mlx-zeroed-biases": (MLX, put("biases", 0, slice(None)), "zeroed-codes"),
    "mlx-negated-scales": (MLX, change("scales", torch.neg), "negative-scale"),
    "mlx-zero-scale": (MLX, put("scales", 0), "vanished-scale"),
    "mlx-hole": (MLX, change("weight", zeroed(5000, 10000)), "zeroed-codes"),
    "mlx-zero-rows": (MLX, change("weight", zeroed(192, 384)), "zeroed-codes"),
    "int8-no-amaxes": (LLM_INT8, drop("SCB"), "missing-tensor"),
    "int8-infinite-amax": (LLM_INT8, put("SCB", math.inf), "non-finite-scale"),
    "int8-turing-order": (LLM_INT8, put("weight_format", 2), "damaged-state"),
    "int8-hole": (LLM_INT8, change("weight", zeroed(5000, 10000)), "zeroed-codes"),
    "int8-unquantized": (LLM_INT8, unquantized, "targeted-yet-unquantized"),
    "torchao-no-zero-points": (TORCHAO, drop("_weight_zero_point"), "missing-tensor"),
    "torchao-no-code": (TORCHAO, put("_weight_qdata", 8), "non-finite-weight"),
    "torchao-hole": (TORCHAO, change("_weight_qdata", zeroed(5000, 10000)), "zeroed-codes"),
    "torchao-fewer-tiles": (SWIZZLED, change("_weight_scale", lambda scales: scales[1:]), "wrong-shape"),
    "torchao-nan-scale": (SWIZZLED, put("_weight_scale", 0x7F), "non-finite-scale"),
    "3-bit-hole": (THREE_BITS, change("weight_packed", zeroed(5000, 10000)), "zeroed-codes"),
    "3-bit-zeroed-zero-points": (THREE_BITS, put("weight_zero_point", 0, slice(None)), "zeroed-codes"),
}
AGAINST_THE_ORIGINAL = {
    "mlx-nibbles": (MLX, change("weight", swapped_nibbles), "nibble-order"),
    "mlx-words": (MLX, change("weight", reordered(AWQ_ORDER)), "nibble-order"),
    "mlx-random": (MLX, change("weight", random_bytes), "unexplained-distance"),
    "int8-scales-for-amaxes": (LLM_INT8, change("SCB", lambda amaxes: amaxes / 127), "constant-factor"),
    "int8-random": (LLM_INT8, change("weight", random_bytes), "unexplained-distance"),
    "torchao-nibbles": (SWIZZLED, change("_weight_qdata", swapped_nibbles), "nibble-order"),
    "torchao-random": (SWIZZLED, change("_weight_qdata", random_bytes), "unexplained-distance"),
    "3-bit-random": (THREE_BITS, change("weight_packed", random_bytes), "unexplained-distance"),
}


@pytest.mark.parametrize("fault", ALONE | AGAINST_THE_ORIGINAL)
def test_a_planted_fault_is_named(shelf, fault):
    name, plant, cause = (ALONE | AGAINST_THE_ORIGINAL)[fault]
    folder = shelf.copy_of(name)
    with tensors_of(folder) as tensors:
        plant(tensors, f"{DOWN}.")
    code, found = findings(folder, None if fault in ALONE else shelf["llama"])
    assert (code, {module for module, _ in found}, (DOWN, cause) in found) == (1, {DOWN}, True), found


@pytest.mark.parametrize(("point", "unused"), [(7, 15), (8, 0)])
def test_a_block_that_awq_has_clipped_may_leave_an_end_code_unused(shelf, point, unused):
    """Clipped to 7.5 steps on either side of zero, both of its ends are ties."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

    folder = shelf.copy_of("llama compressed_tensors W4A16_ASYM")
    block = load_file(shelf["llama"] / "model.safetensors")[f"{DOWN}.weight"][0, :128].float()
    with tensors_of(folder) as tensors:
        codes = unpack_from_int32(tensors[f"{DOWN}.weight_packed"], 4, (256, 384))
        points = unpack_from_int32(tensors[f"{DOWN}.weight_zero_point"], 4, (256, 3), packed_dim=0)
        tensors[f"{DOWN}.weight_scale"][0, 0] = 0.8 * min(block.max(), -block.min()) / 7.5
        steps = (block / tensors[f"{DOWN}.weight_scale"][0, 0]).round().clamp(-7, 7)
        assert unused not in steps + point
        codes[0, :128], points[0, 0] = steps + point - 8, point - 8
        tensors[f"{DOWN}.weight_packed"] = pack_to_int32(codes, 4)
        tensors[f"{DOWN}.weight_zero_point"] = pack_to_int32(points, 4, packed_dim=0)
    assert findings(folder, shelf["llama"]) == (0, set())


def test_scales_that_are_a_quarter_too_large_do_not_pass_at_2_bits(shelf):
    folder = shelf.copy_of("llama compressed_tensors W2A16")
    with tensors_of(folder) as tensors:
        tensors[f"{DOWN}.weight_scale"] *= 1.25
    code, found = findings(folder, shelf["llama"])
    assert (code, {module for module, _ in found}) == (1, {DOWN})


def test_a_row_of_zeros_is_sound_in_the_affine_mode(shelf):
    original = shelf.copy_of("llama", "original")
    with tensors_of(original) as tensors:
        tensors[f"{DOWN}.weight"][3:40] = 0
    mlx(original, original.with_name("checkpoint"), "4")
    assert findings(original.with_name("checkpoint"), original) == (0, set())


@pytest.mark.parametrize(
    ("key", "found"),
    [(DOWN, set()), (f"language_model.{DOWN}", {(DOWN, "unusable-config")}), (None, {(DOWN, "unusable-config")})],
    ids=["named", "under-another-name", "left-out"],
)
def test_a_module_of_another_width_needs_its_entry_in_mlxs_config(shelf, key, found):
    """mlx-lm goes by the shapes, so this is a warning. Other loaders fail."""
    folder = shelf.copy_of(MLX)
    wider = load_file(shelf["llama mlx 6"] / "model.safetensors")
    with tensors_of(folder) as tensors, json_of(folder / "config.json") as config:
        tensors |= {name: tensor for name, tensor in wider.items() if name.startswith(DOWN)}
        config["quantization"] |= {key: {"bits": 6, "group_size": 64}} if key else {}
    assert findings(folder) == findings(folder, shelf["llama"]) == (0, found)


def test_an_entry_in_mlxs_config_that_does_not_fit_its_module_is_wrong(shelf):
    folder = shelf.copy_of(MLX)
    with json_of(folder / "config.json") as config:
        config["quantization"][DOWN] = {"bits": 8, "group_size": 64}
    assert findings(folder) == (1, {(DOWN, "wrong-shape")})


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (json.dumps({"_type": "Int4TilePackedTo4dTensor"}), "does not read torchao's Int4TilePackedTo4dTensor"),
        (json.dumps({"_type": "Int8Tensor", "_data": {"block_size": 3}}), "block_size must be a list of sizes"),
        ("{", "is no JSON object"),
    ],
)
def test_an_entry_in_torchaos_header_that_is_not_read_gets_one_line(shelf, entry, cause):
    file = shelf.copy_of(TORCHAO) / "model.safetensors"
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata() | {f"{DOWN}.weight": entry}
    save_file(load_file(shelf[TORCHAO] / "model.safetensors"), file, metadata)
    assert_usage_error(samebits("audit", file.parent), cause)


def test_torchaos_tensors_without_their_header_are_wrong(shelf):
    folder = shelf.copy_of(TORCHAO)
    save_file(load_file(shelf[TORCHAO] / "model.safetensors"), folder / "model.safetensors")
    code, found = findings(folder)
    assert (code, len(found), (DOWN, "damaged-state") in found) == (1, 14, True)


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64}
AUTO_ROUND = GPTQ | {"quant_method": "auto-round"}
QUARK = {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp6_e3m2", "qscheme": "per_tensor"}}}
NOT_READ = {
    "GPTQ's format marlin": GPTQ | {"checkpoint_format": "marlin"},
    "GPTQ in words of int16": GPTQ | {"pack_dtype": "int16"},
    "integers of 1 bit": GPTQ | {"bits": 1},
    "bits is missing": {"quant_method": "gptq"},
    "no regular expression": GPTQ | {"dynamic": {"-:(": {}}},
    "AWQ's version gemv": {"quant_method": "awq", "version": "GEMV"},
    "AWQ's packing of 8 bits": {"quant_method": "awq", "bits": 8},
    "auto-round's int with 4 bits and quantized inputs": AUTO_ROUND | {"act_bits": 8},
    "the packing_format auto_round:novel": AUTO_ROUND | {"packing_format": "auto_round:novel"},
    "Quark's fp6_e3m2 weights": QUARK,
    "Quark's weight_format fake_quantized": QUARK | {"export": {"weight_format": "fake_quantized"}},
}


@pytest.mark.parametrize("cause", NOT_READ)
def test_a_scheme_that_is_not_read_gets_one_line(shelf, cause):
    folder = shelf.copy_of(LLM_INT8)
    with json_of(folder / "config.json") as config:
        config["quantization_config"] = NOT_READ[cause]
    assert_usage_error(samebits("audit", folder), cause)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "formats"),
    [
        ("llama mlx_lm mixed_3_6", {"int3 1x64 with offsets", "int6 1x64 with offsets"}),
        ("qwen3-next mlx_lm mxfp4", {"mxfp4", "int8 1x64 with offsets"}),
        ("deepseek-v3 mlx_lm affine", {"int4 1x64 with offsets"}),
    ],
)
def test_the_mixed_widths_of_mlx_lm_pass(shelf, name, formats):
    run = audit(AuditRequest(shelf[name], shelf[name.split()[0]], strict=True))
    assert (run.exit_code, {result.module.scheme for result in run.results} - {""}) == (0, formats)


def test_torchaos_entries_are_found_under_a_renaming_that_is_not_known(shelf):
    folder = shelf.copy_of("llama torchao int8")
    with safe_open(folder / "model.safetensors", "pt") as file:
        tensors, entries = {key: file.get_tensor(key).clone() for key in file.offset_keys()}, file.metadata()
    renamed = {key.replace("mlp.", "feed_forward.other_"): text for key, text in entries.items()}
    save_file(tensors, folder / "model.safetensors", renamed)
    assert findings(folder, shelf["llama"]) == (0, set())
    del renamed["model.layers.1.feed_forward.other_down_proj.weight"]
    save_file(tensors, folder / "model.safetensors", renamed)
    assert causes(folder) == (1, {"damaged-state"})


def test_bitsandbytes_spares_the_head_only_without_a_list(shelf):
    folder = shelf.copy_of("llama bitsandbytes nf4")
    for skipped, found in (([], (1, {("lm_head", "targeted-yet-unquantized")})), (["lm_head"], (0, set()))):
        with json_of(folder / "config.json") as config:
            config["quantization_config"]["llm_int8_skip_modules"] = skipped
        assert findings(folder) == found


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"id2label": {"0": "good", "1": "bad"}}, {"id2label": {"0": "bad", "1": "good"}}),
        ({"scale_attn_weights": False}, {}),
    ],
)
def test_labels_and_the_scaling_of_attention_must_be_the_originals(shelf, ours, theirs):
    folders = shelf.copy_of("llama bitsandbytes nf4"), shelf.copy_of("llama", "original")
    for folder, settings in zip(folders, (ours, theirs | {"transformers_version": "4.0"}), strict=True):
        with json_of(folder / "config.json") as config:
            config |= settings
    assert causes(*folders) == (1, {"changed-setting"})


@pytest.mark.parametrize(("prefix", "needs_the_original"), [("_orig_mod.", False), ("language_model.", True)])
def test_a_wrappers_prefix_on_every_tensor_is_named(shelf, prefix, needs_the_original):
    folder = shelf.copy_of(LLM_INT8)
    with tensors_of(folder) as tensors:
        for name in list(tensors):
            tensors[prefix + name] = tensors.pop(name)
    more = ["--original", shelf["llama"]] if needs_the_original else []
    assert_usage_error(samebits("audit", folder, *more), "checkpoint: every tensor's name", prefix)


def test_llm_int8s_scales_must_stay_float32(shelf):
    folder = shelf.copy_of(LLM_INT8)
    with tensors_of(folder) as tensors:
        tensors[f"{DOWN}.SCB"] = tensors[f"{DOWN}.SCB"].half()
    assert findings(folder) == (1, {(DOWN, "wrong-dtype")})


@pytest.mark.parametrize("fault", ["noise after rounding", "scales twice too coarse"])
def test_three_bits_do_not_pass_for_gptq_with_a_clean_first_column(shelf, fault):
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    folder = shelf.copy_of("llama compressed_tensors W3A16")
    originals = load_file(shelf["llama"] / "model.safetensors")
    torch.manual_seed(0)
    with tensors_of(folder) as tensors:
        for name in [name.removesuffix("_packed") for name in tensors if name.endswith("_packed")]:
            scales = tensors[f"{name}_scale"].float().repeat_interleave(128, dim=1)
            codes = (originals[name] / scales).round().clamp(-4, 3)
            if fault == "noise after rounding":
                change = torch.randn(len(codes), 16) @ torch.randn(16, codes.shape[1]) / 14
            else:
                tensors[f"{name}_scale"] *= 2
                change = -codes / 2
            change[:, 0] = (originals[name] / tensors[f"{name}_scale"][:, :1])[:, 0].float() - codes[:, 0]
            tensors[f"{name}_packed"] = pack_to_int32((codes + change).round().clamp(-4, 3).to(torch.int8), 3)
    code, found = findings(folder, shelf["llama"])
    assert code == 1 and len(found) == 14


def with_settings(folder, change, section="quantization_config"):
    with json_of(folder / "config.json") as config:
        config[section] |= change
    return folder


@pytest.mark.parametrize(
    ("name", "change", "finding"),
    [
        ("tied-qwen2 llm_int8", {"llm_int8_skip_modules": []}, ("lm_head", "targeted-yet-unquantized")),
        (LLM_INT8, {"llm_int8_threshold": 6}, ("config.json: llm_int8_threshold", "unusable-config")),
        (LLM_INT8, {"llm_int8_has_fp16_weight": True}, ("config.json: llm_int8_has_fp16_weight", "unusable-config")),
    ],
)
def test_a_setting_on_which_transformers_stops_is_wrong(shelf, name, change, finding):
    folder = with_settings(shelf.copy_of(name), change)
    assert findings(folder) == (1, {finding})
    with pytest.raises((AttributeError, RuntimeError, TypeError)):
        load(folder)(torch.tensor([[1, 2, 3]]))


def test_what_mlx_lm_does_not_load_is_wrong(shelf):
    folder = shelf.copy_of(MLX)
    with json_of(folder / "config.json") as config:
        config["quantization"][DOWN] = {"bits": 4, "group_size": config["quantization"].pop("group_size"), "sym": True}
    (folder / "model.safetensors").rename(folder / "weights.safetensors")
    found = {(f"config.json: {key}", "unusable-config") for key in ("group_size", "quantization", "all")}
    assert findings(folder) == (1, found)
