"""GPTQ, AWQ, auto-round and Quark, as auto-round, GPTQModel and Quark write them."""

import json
import math

import pytest
import torch
from planting import change, drop, put, random_bytes, reordered, swapped_nibbles, unquantized, zeroed
from producers import causes, findings, json_of, tensors_of
from safetensors.torch import load_file
from support import assert_usage_error, samebits

from samebits.harness.audit.run import AuditRequest, audit

GPTQ = "llama gptqmodel"
ACT_ORDER = "llama gptqmodel act-order"
ASYMMETRIC = "llama gptqmodel asymmetric"
V2 = "llama gptqmodel asymmetric v2"
BORROWING = "skewed gptqmodel asymmetric"
CLAMPED = "skewed auto_round auto_gptq asymmetric"
DYNAMIC = "llama gptqmodel dynamic"
AWQ = "llama auto_round auto_awq asymmetric"
SPARING_AWQ = "llama auto_round auto_awq sparing"
AUTO_ROUND = "llama auto_round auto_round"
WIDE = "wide-llama auto_round auto_round"
MIXED = "llama auto_round auto_round mixed"
QUARK = "llama quark uint4_wo_64"
QUARK_FP8 = "llama quark fp8"

DOWN = "model.layers.1.mlp.down_proj"
SPARED = "model.layers.0.self_attn.o_proj"
AWQ_ORDER, AWQ_UNDONE = (0, 2, 4, 6, 1, 3, 5, 7), (0, 4, 1, 5, 2, 6, 3, 7)
ONES = 0x11111111
INT4, MINMAX = "int4 1x64", "int4 1x64 with zero points"

SOUND = {
    GPTQ: {INT4},
    ACT_ORDER: {INT4},
    ASYMMETRIC: {MINMAX},
    V2: {MINMAX},
    BORROWING: {MINMAX},
    DYNAMIC: {INT4, "int8 1x32"},
    **{f"{ASYMMETRIC} int{bits}": {f"int{bits} 1x32 with zero points"} for bits in (2, 3, 6, 7)},
    "llama gptqmodel gptaq": {INT4},
    "qwen3-moe gptqmodel act-order": {INT4},
    AUTO_ROUND: {INT4},
    f"{AUTO_ROUND} tuned": {INT4},
    MIXED: {INT4, "int8 1x64"},
    **{f"{AUTO_ROUND} int{bits}": {f"int{bits} 1x32"} for bits in (2, 3)},
    f"{AUTO_ROUND} int5": {INT4, "int5 1x64"},
    f"{AUTO_ROUND} asymmetric int3": {"int3 1x32 with zero points"},
    "llama auto_round auto_round:gptqmodel asymmetric": {MINMAX},
    "llama auto_round auto_round:auto_awq": {INT4},
    "llama auto_round auto_gptq mixed": {INT4, "int8 1x64"},
    AWQ: {MINMAX},
    SPARING_AWQ: {INT4},
    f"{AUTO_ROUND} MXFP4": {"mxfp4"},
    f"{AUTO_ROUND} NVFP4": {"nvfp4"},
    f"{AUTO_ROUND} FP8_STATIC": {"fp8 row"},
    f"{AUTO_ROUND} FP8_BLOCK": {"fp8 128x128"},
    **{f"{model} auto_round auto_round": {INT4} for model in ("mixtral", "qwen3-moe", "gpt-oss", "gpt2")},
    QUARK: {MINMAX},
    "llama quark int4_wo_64 order": {INT4},
    "llama quark uint4_wo_per_channel": {"int4 row with zero points"},
    "llama quark int4_wo_64 rotated": {INT4},
    "tied-qwen2 quark int4_wo_64 head": {INT4},
    "llama quark int8": {"int8 tensor"},
    QUARK_FP8: {"fp8 tensor"},
    "llama quark ptpc_fp8": {"fp8 row"},
    "llama quark mxfp4": {"mxfp4"},
    "llama quark nvfp4": {"nvfp4"},
}

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("exporters"), pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def made(shelf):
    """In the skewed model a few blocks have no negative value, so that their zero points are 0."""
    with tensors_of(shelf.copy_of("llama", shelf.root / "skewed")) as tensors:
        tensors[f"{DOWN}.weight"][1:200:8, :64].abs_()
    for producer in ("gptqmodel", "auto_round", "quark"):  # Each patches transformers in its own way.
        shelf.compressed([name for name in (*SOUND, CLAMPED, WIDE) if name.split()[1] == producer], "exporters.py")
    return shelf


def planted(shelf, name, plant=None, **settings):
    """The settings go into config.json, and into the producer's own file."""
    folder = shelf.copy_of(name)
    if plant:
        with tensors_of(folder) as tensors:
            plant(tensors, f"{DOWN}.")
    for file in ("config.json", "quantize_config.json"):
        if (folder / file).exists():
            with json_of(folder / file) as config:
                config.get("quantization_config", config).update(settings)
    return folder


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_checkpoint_passes_with_and_without_its_original(made, name):
    assert findings(made[name]) == findings(made[name], made[name.split()[0]]) == (0, set())
    assert {result.module.scheme for result in audit(AuditRequest(made[name])).results} - {""} == SOUND[name]


def shuffled(groups):
    return groups[torch.randperm(len(groups), generator=torch.Generator().manual_seed(0))]


ALONE = {
    "g_idx-without-desc_act": (GPTQ, change("g_idx", shuffled), "unusable-config"),
    "no-g_idx": (ACT_ORDER, drop("g_idx"), "missing-tensor"),
    "zeroed-g_idx": (ACT_ORDER, put("g_idx", 0, slice(None)), "damaged-state"),
    "no-qweight": (GPTQ, drop("qweight"), "missing-tensor"),
    "no-qzeros": (AWQ, drop("qzeros"), "missing-tensor"),
    "symmetric-v2-as-v1": (GPTQ, change("qzeros", lambda words: words + ONES), "stored-zero-point"),
    "one-symmetric-zero-point": (AUTO_ROUND, put("qzeros", 0x77777737), "stored-zero-point"),
    "awq-nan": (AWQ, put("scales", math.nan), "non-finite-scale"),
    "awq-overflow": (AWQ, put("scales", math.inf), "non-finite-scale"),
    "gptq-zero-scale": (GPTQ, put("scales", 0), "vanished-scale"),
    "gptq-negated-scales": (GPTQ, change("scales", torch.neg), "negative-scale"),
    "gptq-unquantized": (GPTQ, unquantized, "targeted-yet-unquantized"),
    "gptq-zero-row": (ACT_ORDER, change("qweight", zeroed(1024, 2048)), "zeroed-codes"),
    "gptq-short-hole": (WIDE, change("qweight", zeroed(9000, 13500)), "zeroed-codes"),
    "gptq-never-written": (GPTQ, change("qweight", torch.zeros_like), "zeroed-codes"),
    "awq-zero-rows": (AWQ, change("qweight", zeroed(1024, 2048)), "zeroed-codes"),
    "awq-zeroed-zero-points": (AWQ, change("qzeros", torch.zeros_like), "zeroed-codes"),
    "quark-no-input-scale": (QUARK_FP8, drop("input_scale"), "missing-input-scale"),
    "quark-upright-scales": (QUARK, change("weight_scale", lambda scales: scales.T), "transposed-scales"),
}
AGAINST_THE_ORIGINAL = {
    "v2-as-v1": (ASYMMETRIC, change("qzeros", lambda words: words + ONES), "stored-zero-point"),
    "v1-as-v2": (V2, change("qzeros", lambda words: words - ONES), "stored-zero-point"),
    "awq-less-one": (AWQ, change("qzeros", lambda words: words - ONES), "stored-zero-point"),
    "awq-zero-points-in-plain-order": (AWQ, change("qzeros", reordered(AWQ_UNDONE)), "stored-zero-point"),
    "sorted-g_idx": (ACT_ORDER, change("g_idx", lambda groups: groups.sort().values), "damaged-state"),
    "other-g_idx": (ACT_ORDER, change("g_idx", shuffled), "damaged-state"),
}
for label, name, role, order in (
    ("gptq", ACT_ORDER, "qweight", AWQ_ORDER),
    ("awq", AWQ, "qweight", AWQ_UNDONE),
    ("auto-round", AUTO_ROUND, "qweight", AWQ_ORDER),
    ("quark", QUARK, "weight", AWQ_UNDONE),
):
    ALONE[f"{label}-hole"] = (name, change(role, zeroed(5300, 10500)), "zeroed-codes")
    AGAINST_THE_ORIGINAL[f"{label}-nibbles"] = (name, change(role, swapped_nibbles), "nibble-order")
    AGAINST_THE_ORIGINAL[f"{label}-words"] = (name, change(role, reordered(order)), "nibble-order")
    AGAINST_THE_ORIGINAL[f"{label}-random"] = (name, change(role, random_bytes), "unexplained-distance")


@pytest.mark.parametrize("fault", ALONE | AGAINST_THE_ORIGINAL)
def test_a_planted_fault_is_named(made, fault):
    name, plant, cause = (ALONE | AGAINST_THE_ORIGINAL)[fault]
    code, found = findings(planted(made, name, plant), None if fault in ALONE else made["llama"])
    assert (code, {module for module, _ in found}, (DOWN, cause) in found) == (1, {DOWN}, True), found


@pytest.mark.parametrize(
    ("name", "settings", "needs_the_original", "cause"),
    [
        (GPTQ, {"checkpoint_format": "gptq_v2"}, False, "stored-zero-point"),
        (ASYMMETRIC, {"checkpoint_format": "gptq_v2"}, True, "stored-zero-point"),
        (V2, {"checkpoint_format": "gptq"}, True, "stored-zero-point"),
        (V2, {"sym": True}, False, "stored-zero-point"),
        (AUTO_ROUND, {"packing_format": "auto_round:gptqmodel"}, False, "stored-zero-point"),
        (ACT_ORDER, {"desc_act": False}, False, "unusable-config"),
        (GPTQ, {"bits": 8}, False, "wrong-shape"),
        (GPTQ, {"group_size": 128}, False, "wrong-shape"),
        (AUTO_ROUND, {"block_name_to_quantize": "model.blocks"}, False, "excluded-yet-quantized"),
        (AUTO_ROUND, {"block_name_to_quantize": "model.language_model.layers"}, False, "excluded-yet-quantized"),
    ],
)
def test_a_setting_that_does_not_describe_the_tensors_is_wrong(made, name, settings, needs_the_original, cause):
    code, found = findings(planted(made, name, **settings), made["llama"] if needs_the_original else None)
    assert (code, (DOWN, cause) in found) == (1, True), found


@pytest.mark.parametrize(
    ("name", "settings", "module", "cause"),
    [
        (SPARING_AWQ, {"modules_to_not_convert": None}, SPARED, "targeted-yet-unquantized"),
        (AWQ, {"modules_to_not_convert": [DOWN]}, DOWN, "excluded-yet-quantized"),
        (AWQ, {"modules_to_not_convert": ["1.mlp.down"]}, DOWN, "ambiguous-exclusion"),
        (GPTQ, {"dynamic": {f"-:{DOWN}": {}}}, DOWN, "excluded-yet-quantized"),
        (GPTQ, {"lm_head": True}, "lm_head", "targeted-yet-unquantized"),
        (DYNAMIC, {"lm_head": False}, "lm_head", "excluded-yet-quantized"),
        (QUARK, {"exclude": ["model.output"]}, "lm_head", "targeted-yet-unquantized"),
        (QUARK, {"exclude": ["lm_head", "*.1.mlp.down*"]}, DOWN, "excluded-yet-quantized"),
    ],
)
def test_the_exclusions_are_held_against_the_tensors(made, name, settings, module, cause):
    assert findings(planted(made, name, **settings)) == (1, {(module, cause)})


@pytest.mark.parametrize(("name", "settings"), [(GPTQ, {"format": "gptq_v2"}), (AWQ, {"format": "gemv"})])
def test_two_keys_for_the_layout_must_agree(made, name, settings):
    assert findings(planted(made, name, **settings)) == (1, {("config.json: format", "unusable-config")})


def test_two_files_must_agree_on_dynamic(made):
    folder = made.copy_of(DYNAMIC)
    with json_of(folder / "quantize_config.json") as config:
        del config["dynamic"]
    assert findings(folder) == (1, {("config.json: dynamic", "unusable-config")})


def test_a_rotation_that_cannot_be_undone_is_not_held_against_the_original(made):
    folder = planted(made, GPTQ, rotation="hadamard")
    assert findings(folder) == (0, set())
    assert_usage_error(samebits("audit", folder, "--original", made["llama"]), "cannot undo GPTQModel's rotation")


def test_a_rotation_of_quarks_must_cancel(made):
    folder = made.copy_of("llama quark int4_wo_64 rotated", "half-rotated")
    with tensors_of(folder) as tensors:
        tensors["lm_head.weight"] = load_file(made["llama"] / "model.safetensors")["lm_head.weight"]
    assert findings(folder, made["llama"]) == (1, {("lm_head", "uncancelled-rotation")})


def test_a_head_whose_override_has_another_name_is_wrong(made):
    folder = made.copy_of(MIXED)
    with json_of(folder / "config.json") as config:
        entries = config["quantization_config"]["extra_config"]
        entries["language_model.lm_head"] = entries.pop("lm_head")
    assert findings(folder) == (1, {("lm_head", "excluded-yet-quantized")})


@pytest.mark.parametrize(
    ("name", "key", "module"),
    [
        (QUARK, "exclude", "mtp.layers.0.self_attn.o_proj"),
        (AWQ, "modules_to_not_convert", "visual.blocks.0.attn.proj"),
    ],
)
def test_what_only_some_loaders_convert_is_a_warning_unless_it_is_excluded(made, name, key, module):
    folder = made.copy_of(name)
    with tensors_of(folder) as tensors:
        tensors[f"{module}.weight"] = torch.ones(256, 256, dtype=torch.bfloat16)
    assert findings(folder) == (0, {(module, "targeted-yet-unquantized")})
    with json_of(folder / "config.json") as config:
        config["quantization_config"][key].append(module)
    assert findings(folder) == (0, set())


def test_the_settings_may_stand_in_quantize_config_alone_and_without_a_method(made):
    folder = made.copy_of(ACT_ORDER)
    with json_of(folder / "config.json") as config:
        del config["quantization_config"]
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 64, "desc_act": True}))
    assert findings(folder, made["llama"]) == (0, set())


def test_two_configs_that_name_other_conventions_are_wrong(made):
    folder = made.copy_of(V2)
    with json_of(folder / "quantize_config.json") as config:
        config["checkpoint_format"] = "gptq"
    assert causes(folder) == (1, {"unusable-config"})


def test_an_underflow_that_sets_the_rest_of_a_word_is_wrong_alone(made):
    """AutoGPTQ shifts each zero point less 1 into its word with an OR, where -1 has all 32 bits set."""

    def as_by_autogptq(words):
        points = ((words + ONES)[..., None] >> 4 * torch.arange(8, dtype=torch.int32) & 15) - 1
        packed = torch.zeros_like(words)
        for place in range(8):
            packed |= points[..., place] << 4 * place
        return packed

    folder = planted(made, BORROWING, change("qzeros", as_by_autogptq), meta={})
    assert findings(folder) == (1, {(DOWN, "stored-zero-point")})


def test_an_underflow_that_auto_round_clamps_shows_against_the_original(made):
    assert findings(made[CLAMPED], made["skewed"]) == (1, {(DOWN, "stored-zero-point")})


def test_scales_that_fp16_rounds_to_zero_in_a_dead_row_are_a_warning(made):
    def kill(scales):
        scales[:, 7] = 0
        return scales

    assert findings(planted(made, GPTQ, change("scales", kill))) == (0, {(DOWN, "vanished-scale")})


def test_the_biases_of_zeros_that_autogptq_adds_are_sound(made):
    folder = made.copy_of(GPTQ)
    with tensors_of(folder) as tensors:
        for name in [name for name in tensors if name.endswith("scales")]:
            tensors[name.replace("scales", "bias")] = torch.zeros_like(tensors[name][0])
    assert findings(folder, made["llama"]) == (0, set())


def test_the_factors_that_autoawq_gives_an_activation_must_cancel(made):
    """It divides the activation by them, and multiplies the next weight's columns."""
    factors = torch.rand(6, generator=torch.Generator().manual_seed(0)) + 0.5
    folder = made.copy_of(AWQ)
    with tensors_of(folder) as tensors:
        tensors["model.layers.1.mlp.act_fn.scales"] = factors.repeat_interleave(64)
    assert causes(folder, made["llama"]) == (1, {"uncancelled-smoothing"})
    with tensors_of(folder) as tensors:
        tensors[f"{DOWN}.scales"] *= factors[:, None]
    assert findings(folder, made["llama"]) == (0, set())
