"""Without the original, tensors are held against the config, and against the rules by which loaders read it."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from producers import causes, findings, json_of, load, tensors_of
from safetensors.torch import save_file
from support import samebits

from samebits.harness.audit.alone.missing import absences
from samebits.harness.audit.alone.sizes import wrong_sizes
from samebits.harness.audit.checkpoint import Checkpoint
from samebits.harness.audit.files import folder as folders
from samebits.harness.audit.files.tensors import Stored

LLAMA = "llama compressed_tensors W4A16"
EXPERTS = "mixtral modelopt NVFP4_DEFAULT"
FP8 = "llama deepseek"
LAYERS = ("model.layers.0", "model.layers.1")

pytestmark = [pytest.mark.xdist_group("audit"), pytest.mark.filterwarnings("ignore")]


def without(shelf, name, part):
    folder = shelf.copy_of(name)
    with tensors_of(folder) as tensors:
        for key in [key for key in tensors if part in key]:
            del tensors[key]
    return folder


def with_plain(shelf, name, part, key=None, exclusions=None):
    """The modules whose names hold `part` are the original's."""
    folder = without(shelf, name, part)
    with tensors_of(folder) as ours, tensors_of(shelf.copy_of(name.split()[0], "original")) as theirs:
        ours |= {name: tensor for name, tensor in theirs.items() if part in name}
    if key:
        with json_of(folder / "config.json") as config:
            config["quantization_config"][key] = exclusions
    return folder


@pytest.mark.parametrize(
    ("name", "part"),
    [
        *((LLAMA, part) for part in ("embed_tokens", "lm_head", "model.norm", "input_layernorm", "self_attn")),
        *((LLAMA, f"{word}_proj") for word in ("q", "k", "v", "o", "gate", "up", "down")),
        *((EXPERTS, part) for part in (".experts.", ".gate.", ".experts.3.", ".w2.")),
        ("llava bitsandbytes nf4", "vision_tower"),
    ],
)
@pytest.mark.slow
def test_what_every_layer_lacks_is_missing_all_the_same(shelf, name, part):
    assert causes(without(shelf, name, part)) == (1, {"missing-tensor"})


@pytest.mark.parametrize(
    "setting", ["vocab_size", "hidden_size", "intermediate_size", "num_key_value_heads", "num_hidden_layers"]
)
def test_a_size_that_no_tensor_has_is_one_finding_for_the_config(shelf, setting):
    folder = shelf.copy_of(LLAMA)
    with json_of(folder / "config.json") as config:
        config[setting] //= 2
    assert findings(folder) == (1, {(f"config.json: {setting}", "wrong-shape")})


def test_in_an_unfamiliar_model_names_are_only_a_guess(shelf):
    folder = without(shelf, LLAMA, "down_proj")
    with json_of(folder / "config.json") as config:
        config["model_type"] = "novel"
    assert causes(folder) == (0, {"missing-tensor"})


@pytest.mark.parametrize("name", [LLAMA, "llama modelopt NVFP4_DEFAULT", FP8, "llama compressed_tensors FP8"])
def test_a_hole_in_a_file_is_wrong_wherever_it_lies(shelf, name):
    file = shelf.copy_of(name) / "model.safetensors"
    whole = file.read_bytes()
    size = 2**15
    for start in range(20_001, len(whole) - size, len(whole) // 12):
        file.write_bytes(whole[:start] + bytes(size) + whole[start + size :])
        assert findings(file.parent)[0] == 1, start


def test_rows_that_pad_a_vocabulary_are_no_hole(shelf):
    folder = shelf.copy_of(LLAMA)
    with tensors_of(folder) as tensors:
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[name][-64:] = tensors[name][0] = 0
    assert findings(folder) == (0, set())


@pytest.mark.parametrize(
    ("name", "role", "factor"),
    [("FP8", "input_scale", 0.01), ("FP8", "input_scale", 1e6), ("NVFP4", "input_global_scale", 672**-2)],
)
def test_a_static_input_scale_is_held_against_the_norm_before_it(shelf, name, role, factor):
    folder = shelf.copy_of(f"llama compressed_tensors {name}")
    with tensors_of(folder) as tensors:
        tensors[f"{LAYERS[0]}.mlp.up_proj.{role}"] *= factor
    assert findings(folder) == (1, {(f"{LAYERS[0]}.mlp.up_proj", "implausible-scale")})


@pytest.mark.parametrize("module", ["self_attn.o_proj", "mlp.down_proj"])
def test_a_static_input_scale_is_held_against_the_weights_before_it(shelf, module):
    folder = shelf.copy_of("llama modelopt FP8_DEFAULT")
    assert findings(folder) == (0, set())
    with tensors_of(folder) as tensors:
        tensors[f"{LAYERS[1]}.{module}.input_scale"] /= 448
    assert findings(folder) == (1, {(f"{LAYERS[1]}.{module}", "implausible-scale")})


STATIC = {"num_bits": 8, "type": "int", "strategy": "tensor", "dynamic": False}
RUNNING = {"type": "hadamard", "head_dim": 64}


@pytest.mark.parametrize(
    ("group", "weights"),
    [({}, {"strategy": "group"}), ({"format": "pack-quantized"}, {}), ({"format": "mxfp4-pack-quantized"}, {})],
)
def test_a_group_whose_format_or_strategy_is_not_that_of_its_weights(shelf, group, weights):
    folder = shelf.copy_of("llama compressed_tensors NVFP4A16")
    assert causes(folder)[0] == 0
    with json_of(folder / "config.json") as config:
        own = config["quantization_config"]["config_groups"]["group_0"]
        own |= group
        own["weights"] |= weights
    code, found = causes(folder)
    assert (code, found - {"unequal-global-scales"}) == (1, {"unusable-config"})


def rotating(target, *places):
    uses = [{"targets": [target], "location": place} for place in places]
    return {"transform_config": {"config_groups": {"R": RUNNING | {"apply": uses}}}}


@pytest.mark.parametrize(
    ("settings", "group", "cause"),
    [
        ({"quantization_status": "frozen"}, {}, "unusable-config"),
        ({"kv_cache_scheme": STATIC}, {}, "missing-input-scale"),
        ({"ignore": []}, {}, "targeted-yet-unquantized"),
        ({}, {"output_activations": STATIC}, "missing-tensor"),
        ({}, {"input_activations": STATIC | {"num_bits": 4, "dynamic": True}}, "unusable-config"),
        (rotating("lm_head", "input", "weight_input"), {}, "uncancelled-rotation"),
        (rotating("re:.*self_attn$", "k_cache"), {}, "uncancelled-rotation"),
        (rotating("re:.*mlp$", "input"), {}, "uncancelled-rotation"),
    ],
)
def test_the_whole_config_of_compressed_tensors_is_held_against_the_tensors(shelf, settings, group, cause):
    folder = shelf.copy_of("tied-qwen2 compressed_tensors W8A8")
    assert findings(folder) == (0, set())
    with json_of(folder / "config.json") as config:
        config["quantization_config"] |= settings
        config["quantization_config"]["config_groups"]["group_0"] |= group
    code, found = causes(folder)
    assert (code, found - {"running-rotation"}) == (1, {cause})


def test_a_group_that_vllm_fuses_has_one_scheme(shelf):
    folder = with_plain(shelf, LLAMA, "k_proj", "ignore", ["lm_head", "re:.*k_proj"])
    assert findings(folder) == (1, {(f"{layer}.self_attn.k_proj", "partly-quantized-group") for layer in LAYERS})


@pytest.mark.parametrize(
    ("exclusions", "is_wrong"),
    [(None, True), (["o_proj"], True), ([f"{layer}.self_attn.o_proj" for layer in LAYERS], False)],
)
def test_an_fp8_model_names_each_plain_projection_in_full(shelf, exclusions, is_wrong):
    folder = with_plain(shelf, FP8, "o_proj", "modules_to_not_convert", exclusions)
    assert causes(folder) == ((1, {"targeted-yet-unquantized"}) if is_wrong else (0, set()))


def test_no_loader_of_fp8_matches_by_substring(shelf):
    folder = shelf.copy_of(FP8)
    with json_of(folder / "config.json") as config:
        config["quantization_config"]["modules_to_not_convert"] = ["gate", "lm_head"]
    assert findings(folder) == (0, set())


def test_routers_towers_and_projectors_need_no_exclusion_and_other_names_are_a_guess(shelf):
    folder = shelf.copy_of(EXPERTS)
    (folder / "hf_quant_config.json").unlink()
    with json_of(folder / "config.json") as config:
        config["quantization_config"]["ignore"] = ["lm_head"]
    added = ("vision_tower.encoder.layers.0.self_attn.q_proj", "model.visual.blocks.0.attn.qkv", "mm_projector.proj.0")
    with tensors_of(folder) as tensors:
        tensors |= {f"{name}.weight": torch.ones(8, 8) for name in (*added, "model.novel")}
    assert findings(folder) == (0, {("model.novel", "targeted-yet-unquantized")})


FP8_SETTINGS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
BYTES = torch.full((128, 128), 0x22, dtype=torch.uint8)
FP8_CODES = BYTES.view(torch.float8_e4m3fn)
EXPONENTS = torch.full((128, 4), 120, dtype=torch.uint8)
E8M0 = EXPONENTS.view(torch.float8_e8m0fnu)
EXPERT = "layers.0.ffn.experts.0.w1"
NVFP4 = {"weight": BYTES[:, :64], "weight_scale": (BYTES[:, :8] | 0x58).view(torch.float8_e4m3fn)}
NVFP4 |= {"weight_scale_2": torch.tensor(1e-4), "input_scale": torch.tensor(1e-3)}
MIXED = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"layers.0.ffn.experts": {"quant_algo": "NVFP4"}}}

# The settings and the tensors' names of published checkpoints, over one or two small modules.
PUBLISHED = {
    "NVFP4 experts in an FP8 model": (
        FP8_SETTINGS | MIXED | {"ignore": ["*.attn.*"]},
        {EXPERT: NVFP4, "layers.0.attn.wq_a": {"weight": FP8_CODES, "scale": E8M0[:1, :1]}},
    ),
    "MXFP8 scales named as DeepSeek's": (
        {"quant_method": "modelopt", "quant_algo": "MXFP8"},
        {"proj": {"weight": FP8_CODES, "weight_scale_inv": EXPONENTS}},
    ),
    "a fmt that no loader reads": (
        FP8_SETTINGS | {"fmt": "float8_e4m3fn"},
        {"proj": {"weight": FP8_CODES, "weight_scale_inv": torch.ones(1, 1) / 1000}},
    ),
    "expert_dtype": (
        FP8_SETTINGS | {"expert_dtype": "fp4"},
        {EXPERT: {"weight": BYTES[:, :64], "weight_scale_inv": E8M0}},
    ),
    "store_dtype": (
        FP8_SETTINGS | {"store_dtype": "mxfp4"},
        {EXPERT: {"weight": BYTES[:, :64], "weight_scale": EXPONENTS}},
    ),
    "W4A16_MXFP4": (
        {"quant_method": "modelopt", "quant_algo": "W4A16_MXFP4"},
        {"proj": {"weight": BYTES[:, :64], "weight_scale": EXPONENTS}},
    ),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_forms_of_published_checkpoints_are_read(name):
    settings, modules = PUBLISHED[name]
    Path("config.json").write_text(json.dumps({"quantization_config": settings}))
    tensors = {f"{module}.{role}": each.clone() for module, own in modules.items() for role, each in own.items()}
    save_file({key: each.contiguous() for key, each in tensors.items()}, "model.safetensors")
    assert not {module for module, _ in findings(Path())[1]} & set(modules)


@pytest.mark.parametrize("has_indexes", [False, True])
def test_of_two_formats_in_a_folder_that_of_transformers_is_read(shelf, has_indexes):
    folder = shelf.copy_of(FP8)
    save_file({"layers.0.attention.wq.weight": FP8_CODES}, folder / "consolidated.safetensors")
    for file in list(folder.glob("*.safetensors")) if has_indexes else ():
        listed = dict.fromkeys((stored.name for stored in folders.tensors_in(file)), file.name)
        Path(f"{file}.index.json").write_text(json.dumps({"weight_map": listed}))
    finished = samebits("audit", folder, "--strict")
    assert (finished.code, "consolidated.safetensors was not read" in finished.out) == (0, True)


def test_what_transformers_and_macos_leave_behind_does_not_stop_an_audit(shelf):
    folder = shelf.copy_of(LLAMA)
    (folder / "._model.safetensors").write_bytes(b"\x00\x05\x16\x07Mac OS X")
    assert findings(folder) == (0, set())
    stale = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(stale))
    assert load(folder).lm_head.weight.any()
    assert findings(folder, shelf["llama"]) == (0, {("model.safetensors.index.json", "index-mismatch")})


def test_a_stored_rotation_of_queries_and_keys_is_sound_if_it_turns_both(shelf):
    from compressed_tensors.transform.utils.hadamard import deterministic_hadamard_matrix

    folder = shelf.copy_of(LLAMA)
    with tensors_of(folder) as tensors:
        tensors[f"{LAYERS[0]}.self_attn.R3_q_attn.weight"] = deterministic_hadamard_matrix(64, torch.float32)
    for places, expected in ((["q_attn", "k_cache"], (0, set())), (["q_attn"], (1, {"uncancelled-rotation"}))):
        uses = [{"targets": ["re:.*self_attn$"], "location": place} for place in places]
        with json_of(folder / "config.json") as config:
            schemes = {"R3": {"type": "hadamard", "head_dim": 64, "apply": uses}}
            config["quantization_config"]["transform_config"] = {"config_groups": schemes}
        assert causes(folder) == causes(folder, shelf["llama"]) == expected


@pytest.mark.slow
def test_no_language_model_of_transformers_is_wrong_by_its_names_and_sizes(monkeypatch):
    """Each is built without its data, and gets the names under which transformers saves it."""
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    save_file({"any": BYTES}, "model.safetensors")
    accused, tried = {}, 0
    for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            config = transformers.AutoConfig.for_model(model_type)
            for key in ("num_experts", "n_routed_experts", "num_local_experts"):
                if isinstance(count := getattr(config.get_text_config(), key, None), int):
                    setattr(config.get_text_config(), key, min(count, 16))
            with torch.device("meta"):
                model = transformers.AutoModelForCausalLM.from_config(config)
            state = {key: each for key, each in model.state_dict().items() if key not in model.all_tied_weights_keys}
            state = revert_weight_conversion(model, state)
        except Exception:  # Its default config describes no model.
            continue
        settings = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
        Path("config.json").write_text(json.dumps(settings | {"quantization_config": {"quant_method": "bitsandbytes"}}))
        listing = [
            Stored(key, Path(), "BF16", tuple(each.shape), 0, 2 * math.prod(each.shape)) for key, each in state.items()
        ]
        listing.append(Stored("quantized.weight", Path(), "U8", (4, 4), 0, 16))
        monkeypatch.setattr(folders, "tensors_in", lambda _, listing=listing: listing)
        checkpoint = Checkpoint(Path())
        if wrong := [
            name for name, flaw in (*absences(checkpoint), *wrong_sizes(checkpoint)) if flaw.verdict == "wrong"
        ]:
            accused[model_type] = wrong[0]
        tried += 1
    assert (accused, tried > 120) == ({}, True)
