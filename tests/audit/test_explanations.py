"""With the original, a difference passes only under an explanation that was verified."""

import copy
from pathlib import Path

import producers
import pytest
import torch
import transformers
from producers import causes, findings, json_of, load, tensors_of

LLAMA = "llama compressed_tensors W4A16"
AWQ = "tied-qwen2 modelopt INT4_AWQ"
GEMMA = "gemma3 modelopt INT4_AWQ"
DOWN = "model.layers.1.mlp.down_proj"

pytestmark = [pytest.mark.xdist_group("audit"), pytest.mark.filterwarnings("ignore")]


def against_original(shelf, name, change):
    """`change` takes the checkpoint's tensors."""
    folder = shelf.copy_of(name)
    with tensors_of(folder) as tensors:
        change(tensors)
    return findings(folder, shelf[name.split()[0]])


def quantized_after(shelf, model, change, preset="W4A16"):
    """`change` takes the original's tensors, before they are quantized."""
    torch.manual_seed(0)
    changed = shelf.copy_of(model, "changed")
    with tensors_of(changed) as tensors:
        change(tensors)
    producers.compressed_tensors(changed, Path("checkpoint"), preset)
    return Path("checkpoint"), shelf[model]


def each(ending, how):
    return lambda tensors: tensors.update(
        {n: how(t.clone()).to(t.dtype) for n, t in tensors.items() if n.endswith(ending)}
    )


def zeroed(index):
    def how(weight):
        weight[index] = 0
        return weight

    return how


@pytest.mark.parametrize(
    ("name", "part"),
    [
        (LLAMA, "embed_tokens"),
        (LLAMA, "model.norm"),
        (LLAMA, "lm_head"),
        (LLAMA, "down_proj"),
        (AWQ, "q_proj.bias"),
        ("mixtral modelopt NVFP4_DEFAULT", ".experts."),
        ("mixtral modelopt NVFP4_DEFAULT", ".gate."),
        ("llava bitsandbytes nf4", "vision_tower"),
        ("gpt-oss gpt_oss", "sinks"),
        ("gpt-oss gpt_oss", "down_proj_bias"),
        ("qwen3-next modelopt NVFP4_DEFAULT", "A_log"),
        ("deepseek-v3 modelopt NVFP4_DEFAULT", "e_score_correction_bias"),
    ],
)
def test_every_tensor_of_the_original_must_be_there(shelf, name, part):
    def drop(tensors):
        for key in [key for key in tensors if part in key]:
            del tensors[key]

    code, found = against_original(shelf, name, drop)
    assert (code, {cause for _, cause in found}) == (1, {"missing-tensor"})


def test_integers_and_shapes_are_compared_too(shelf):
    folder, original = shelf.copy_of(LLAMA), shelf.copy_of("llama", "original")
    table = torch.arange(512).view(128, 4)
    with tensors_of(folder) as ours, tensors_of(original) as theirs:
        theirs |= {"model.kept.table": table, "model.zeroed.table": table}
        ours |= {"model.kept.table": table.int(), "model.zeroed.table": table * 0}
        ours["lm_head.weight"] = ours["lm_head.weight"].view(256, 512)
    code, found = findings(folder, original)
    assert (code, {module for module, _ in found}) == (1, {"model.zeroed", "lm_head"})


def test_a_tensor_that_the_original_lacks_is_not_passed(shelf):
    added = {f"{DOWN}.bias": torch.ones(256), "model.layers.1.mlp.up_proj.bias": torch.zeros(384)}
    assert (DOWN, "no-original") in against_original(shelf, LLAMA, lambda tensors: tensors.update(added))[1]


def test_buffers_and_a_tied_head_may_be_left_out_and_drafts_are_a_warning(shelf):
    folder, original = shelf.copy_of(AWQ), shelf.copy_of("tied-qwen2", "original")
    with tensors_of(original) as theirs:
        theirs["lm_head.weight"] = theirs["model.embed_tokens.weight"]
        theirs["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(32)
        theirs["model.layers.2.eh_proj.weight"] = torch.ones(4, 4)
    assert findings(folder, original) == (0, set())
    for place in (folder, original):
        with json_of(place / "config.json") as config:
            config["num_nextn_predict_layers"] = 1
    assert findings(folder, original) == (0, {("model.layers.2.eh_proj", "missing-tensor")})


def smoothed(readers, norm=None, writer=None, spread=0.3):
    """Moves factors into the columns of the readers, out of a norm or out of a weight's rows, in every layer."""

    def change(tensors):
        for layer in ("model.layers.0.", "model.layers.1."):
            factors = (torch.randn(tensors[f"{layer}{readers[0]}.weight"].shape[1]) * spread).exp()
            changes = dict.fromkeys(readers, factors) | {norm: 1 / factors, writer: 1 / factors[:, None]}
            for name in filter(None, changes):
                each(f"{layer}{name}.weight", lambda weight, name=name, changes=changes: weight * changes[name])(
                    tensors
                )

    return change


QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
GATE_UP = ("mlp.gate_proj", "mlp.up_proj")
SMOOTHINGS = {
    "through a norm": ("llama", smoothed(QKV, "input_layernorm"), True),
    "from up to down": ("llama", smoothed(["mlp.down_proj"], writer="mlp.up_proj"), True),
    "never folded": ("llama", smoothed(QKV), False),
    "without v": ("llama", smoothed(QKV[:2], "input_layernorm"), False),
    "into the wrong norm": ("llama", smoothed(QKV, "post_attention_layernorm"), False),
    "from gate to down": ("llama", smoothed(["mlp.down_proj"], writer="mlp.gate_proj"), False),
    "into w, where the gain is 1 + w": ("gemma3", smoothed(GATE_UP, "pre_feedforward_layernorm"), False),
    "into a norm that comes last": ("olmo2", smoothed(GATE_UP, "post_attention_layernorm"), False),
    "into a norm that the MLP reads too": ("cohere", smoothed(QKV, "input_layernorm"), False),
}


@pytest.mark.parametrize("preset", ["W4A16", "W8A8"])
@pytest.mark.parametrize("smoothing", SMOOTHINGS)
def test_a_smoothing_passes_exactly_when_the_model_still_computes_the_same(shelf, smoothing, preset):
    model, change, cancels = SMOOTHINGS[smoothing]
    folder, original = quantized_after(shelf, model, change, preset)
    tokens = torch.arange(3, 35)[None]
    before, after = (load(each).float()(tokens).logits for each in (original, "changed"))
    assert ((after - before).norm() < 0.01 * before.norm()) == cancels
    code, found = causes(folder, original)
    assert (code, bool(found)) == ((0, False) if cancels else (1, True))
    assert cancels or found & {"uncancelled-smoothing", "wrong-scales"}


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (AWQ, each("layernorm.weight", torch.zeros_like), "zeroed-tensor"),
        (AWQ, each("1.mlp.gate_proj.weight_scale", lambda scales: scales * 16), "constant-factor"),
        (AWQ, each("1.mlp.up_proj.weight_scale", lambda scales: scales * 16), "constant-factor"),
        (
            AWQ,
            each("o_proj.pre_quant_scale", lambda factors: factors * torch.linspace(0.5, 2, 256)),
            "uncancelled-smoothing",
        ),
        (GEMMA, each("1.self_attn.q_proj.weight_scale", lambda scales: scales * 2), "constant-factor"),
        (LLAMA, each("layernorm.weight", lambda norm: norm + 1), "norm-offset"),
        (GEMMA, each("q_norm.weight", lambda norm: norm - 1), "norm-offset"),
        (LLAMA, each("embed_tokens.weight", torch.zeros_like), "zeroed-tensor"),
        (
            LLAMA,
            each("weight_packed", lambda codes: torch.randint_like(codes, -(2**31), 2**31)),
            "unexplained-distance",
        ),
        (LLAMA, each("0.input_layernorm.weight", lambda norm: norm * 1.02), "unexplained-distance"),
    ],
)
def test_damage_does_not_hide_behind_an_explanation(shelf, name, change, cause):
    code, found = against_original(shelf, name, change)
    assert code == 1
    assert cause in {cause for _, cause in found}


def test_factors_that_cancel_may_not_crush_the_weights(shelf):
    assert causes(*quantized_after(shelf, "llama", smoothed(QKV, "input_layernorm", spread=1.2))) == (
        1,
        {"magnified-error"},
    )


def test_only_a_format_whose_loaders_apply_pre_quant_scale_may_cancel_with_it(shelf):
    def move(tensors):
        tensors[f"{DOWN}.weight_scale"] /= 8
        tensors[f"{DOWN}.pre_quant_scale"] = torch.full((384,), 8.0)

    assert against_original(shelf, LLAMA, move) == (1, {(DOWN, "not-understood"), (DOWN, "constant-factor")})


def test_rounding_at_random_does_not_pass_for_tuned_rounding(shelf):
    folder = shelf.copy_of("llama compressed_tensors W8A8")
    with tensors_of(folder) as ours, tensors_of(shelf.copy_of("llama", "original")) as theirs:
        scaled = theirs[f"{DOWN}.weight"].float() / ours[f"{DOWN}.weight_scale"]
        noise = torch.rand(scaled.shape, generator=torch.Generator().manual_seed(0))
        ours[f"{DOWN}.weight"] = (scaled + noise).floor().clamp(-128, 127).to(torch.int8)
    assert findings(folder, shelf["llama"]) == (1, {(DOWN, "unexplained-distance")})


def test_weights_that_were_fused_are_compared_by_their_parts(shelf):
    def fuse(tensors):
        for role in ("weight", "weight_scale"):
            parts = [tensors.pop(f"model.layers.0.{part}.{role}") for part in GATE_UP]
            tensors[f"model.layers.0.mlp.gate_up_proj.{role}"] = torch.cat(parts)

    warnings = {(f"model.layers.0.{part}", "missing-tensor") for part in GATE_UP}
    assert against_original(shelf, "llama compressed_tensors W8A8", fuse) == (0, warnings)


@pytest.mark.parametrize("model", ["bert", "t5"])
def test_what_an_encoders_class_ties_or_never_reads_is_accounted_for(model):
    """Published originals hold tensors that their own class drops, and BERT's head has a name of its own."""
    torch.manual_seed(0)
    if model == "bert":
        kind = transformers.BertForMaskedLM
        kind(transformers.BertConfig(**producers.SIZES)).save_pretrained("original")
        unused = "bert.pooler.dense.weight"
    else:
        kind = transformers.T5ForConditionalGeneration
        kind(transformers.T5Config(vocab_size=512, d_model=128, d_ff=256, num_layers=2)).save_pretrained("original")
        unused = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
    with tensors_of(Path("original")) as tensors:
        tensors[unused] = torch.ones(8, 8)
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True)
    kind.from_pretrained("original", quantization_config=settings, device_map="cpu").save_pretrained("checkpoint")
    if model == "bert":
        with tensors_of(Path("checkpoint")) as tensors:
            tensors["cls.predictions.decoder.weight"] = tensors["bert.embeddings.word_embeddings.weight"]
    assert findings(Path("checkpoint"), Path("original")) == (0, set())


def test_rows_of_next_to_nothing_may_round_away(shelf):
    def deaden(weight):
        weight[64:-64] *= 1e-9
        return weight

    folder, _ = quantized_after(shelf, "llama", each("up_proj.weight", deaden), "FP8")
    assert findings(folder, Path("changed")) == (0, set())


def test_a_gain_of_1_plus_w_may_be_cast_as_a_whole(shelf):
    round_trip = each("norm.weight", lambda norm: (1 + norm).bfloat16() - 1)
    assert causes(*quantized_after(shelf, "gemma3", round_trip)) == (0, set())


def in_llama_cpp_order(weight):
    return weight.view(-1, 2, 32, 256).transpose(1, 2).reshape(weight.shape)


def with_one_direction(weight):
    return weight + torch.randn(len(weight), 1) * torch.randn(weight.shape[1]) / 250


BEFORE_QUANTIZING = {
    "the last rows": (each("_proj.weight", zeroed(slice(-8, None))), "zeroed-codes"),
    "one column": (each(f"{DOWN}.weight", zeroed((..., 7))), "zeroed-codes"),
    "one block": (each(f"{DOWN}.weight", zeroed((5, slice(128)))), "damaged-blocks"),
    "signs": (each("_proj.weight", torch.abs), "unexplained-distance"),
    "llama.cpp's order": (each(("q_proj.weight", "k_proj.weight"), in_llama_cpp_order), "permuted-rows"),
    "another model": (each("_proj.weight", lambda weight: torch.randn_like(weight) / 50), "unexplained-distance"),
    "a change of rank 1": (each("_proj.weight", with_one_direction), "unexplained-distance"),
    "noise as large as GPTQ's": (each("_proj.weight", lambda w: w + torch.randn_like(w) / 350), "unexplained-distance"),
}


@pytest.mark.parametrize("preset", ["W4A16", "NVFP4", "FP8_DYNAMIC"])
@pytest.mark.parametrize("fault", BEFORE_QUANTIZING)
def test_a_weight_that_is_not_its_original_fails_with_one_cause(shelf, fault, preset):
    change, cause = BEFORE_QUANTIZING[fault]
    code, found = causes(*quantized_after(shelf, "llama", change, preset))
    assert (code, len(found)) == (1, 1)
    assert found == {cause} or (fault, preset) == ("one block", "NVFP4")  # There the block's scales are zero.


def test_the_nearest_codes_under_scales_that_clip_do_not_pass(shelf):
    folder = shelf.copy_of("llama compressed_tensors FP8_DYNAMIC")
    with tensors_of(folder) as ours, tensors_of(shelf.copy_of("llama", "original")) as theirs:
        ours[f"{DOWN}.weight_scale"] /= 2
        scaled = theirs[f"{DOWN}.weight"].float() / ours[f"{DOWN}.weight_scale"]
        ours[f"{DOWN}.weight"] = scaled.clamp(-448, 448).to(torch.float8_e4m3fn)
    assert findings(folder, shelf["llama"]) == (1, {(DOWN, "wrong-scales")})


def test_zero_points_that_were_folded_into_clamped_codes_do_not_pass(shelf):
    folder = shelf.copy_of("llama compressed_tensors W8A8")
    with tensors_of(folder) as ours, tensors_of(shelf.copy_of("llama", "original")) as theirs:
        weight = theirs[f"{DOWN}.weight"].float()
        low, high = weight.aminmax(dim=1, keepdim=True)
        scales = ((high - low) / 255).bfloat16()
        ours[f"{DOWN}.weight_scale"] = scales
        ours[f"{DOWN}.weight"] = ((weight - low) / scales - 128).round().clamp(-128, 127).to(torch.int8)
    assert findings(folder, shelf["llama"]) == (1, {(DOWN, "unexplained-distance")})


def rotated(shelf, type, uses, randomize=False):
    """By compressed-tensors' own transforms. Each use is a target, a location and whether it is the inverse."""
    from compressed_tensors.transform import TransformArgs, TransformConfig, TransformScheme, apply_transform_config

    apply = [
        TransformArgs(targets=f"re:.*{target}$", location=place, inverse=inverse) for target, place, inverse in uses
    ]
    scheme = TransformScheme(type=type, head_dim=64, randomize=randomize, apply=apply)
    config = TransformConfig(config_groups={"R": scheme})
    model = load(shelf["llama"])
    apply_transform_config(model, config)
    state = copy.deepcopy(model.state_dict())
    folder, original = quantized_after(shelf, "llama", lambda tensors: tensors.update({n: state[n] for n in tensors}))
    with tensors_of(folder) as tensors, json_of(folder / "config.json") as settings:
        tensors |= {name: tensor for name, tensor in state.items() if ".R_" in name}
        settings["quantization_config"]["transform_config"] = config.model_dump(mode="json")
    return folder, original


V_AND_O = [("v_proj", "weight_output", False), ("o_proj", "weight_input", True)]
AT_DOWN = [("down_proj", "input", False), ("down_proj", "weight_input", True)]
STREAM = [
    ("(embed_tokens|o_proj|down_proj)", "weight_output", False),
    ("([qkv]_proj|gate_proj|up_proj|lm_head)", "weight_input", True),
]


@pytest.mark.parametrize(("type", "randomize"), [("hadamard", False), ("hadamard", True), ("random-hadamard", False)])
@pytest.mark.parametrize(("uses", "warnings"), [(V_AND_O, set()), (AT_DOWN, {"running-rotation"})])
def test_a_declared_rotation_is_undone(shelf, type, randomize, uses, warnings):
    folder, original = rotated(shelf, type, uses, randomize)
    assert causes(folder) == causes(folder, original) == (0, warnings)


@pytest.mark.parametrize("uses", [V_AND_O[:1], V_AND_O[1:], AT_DOWN[:1], AT_DOWN[1:], STREAM], ids=str)
def test_a_declared_rotation_that_does_not_cancel_fails(shelf, uses):
    """That of the stream would cancel only if the norms had been folded into the weights."""
    assert causes(*rotated(shelf, "hadamard", uses))[0] == 1


def test_a_stored_rotation_is_judged(shelf):
    folder, _ = rotated(shelf, "random-hadamard", AT_DOWN)
    with tensors_of(folder) as tensors:
        tensors[f"{DOWN}.R_input.weight"][3] = 1
    assert (f"{DOWN}.R_input", "damaged-state") in findings(folder)[1]


@pytest.mark.parametrize(
    ("change", "setting"),
    [
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 100}}, "rope_theta"),
        ({"rope_scaling": {"type": "linear", "factor": 4}}, "rope_type"),
        ({"rms_norm_eps": 0.1}, "rms_norm_eps"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings"),
        ({"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 32}, "head_dim"),
        ({"rms_norm_eps": None}, "rms_norm_eps"),
        ({"is_causal": False}, "is_causal"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"architectures": ["GemmaForCausalLM"]}, "architectures"),
    ],
)
def test_the_settings_are_compared(shelf, change, setting):
    folder = shelf.copy_of(LLAMA)
    with json_of(folder / "config.json") as config:
        config |= change
    code, found = findings(folder, shelf["llama"])
    assert (code, (f"config.json: {setting}", "changed-setting") in found) == (1, True)


@pytest.mark.parametrize("stated", [{"tie_word_embeddings": False}, {}])
def test_a_head_that_is_untied_must_be_there(shelf, stated):
    folder = shelf.copy_of(AWQ)
    with json_of(folder / "config.json") as config:
        del config["tie_word_embeddings"]
        config |= stated
    assert findings(folder) == (1, {("lm_head", "missing-tensor")})
    assert findings(folder, shelf["tied-qwen2"]) == (1, {("config.json: tie_word_embeddings", "changed-setting")})


def test_a_config_that_another_release_of_transformers_wrote_is_the_same(shelf):
    original = shelf.copy_of("gemma3", "original")
    with json_of(original / "config.json") as config:
        for key in ("rope_parameters", "layer_types", "_sliding_window_pattern", "dtype"):
            del config[key]
        config |= {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "rope_scaling": None, "sliding_window_pattern": 6}
        config |= {"transformers_version": "4.50.0", "torch_dtype": "bfloat16", "cache_implementation": "hybrid"}
    assert findings(shelf[GEMMA], original) == (0, set())
