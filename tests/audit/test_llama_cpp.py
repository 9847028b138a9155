"""Files that llama.cpp's own converter and programs have made."""

import json
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from llama_cpp_files import change_bytes, convert, need_llama_cpp, program
from producers import CONFIGS, EXPERTS, LINEAR_ATTENTION, SIZES, findings, json_of, original, tensors_of

from samebits.harness.audit.checkpoint import Checkpoint, model_at
from samebits.harness.audit.gguf.architectures import CONVERSIONS
from samebits.harness.audit.gguf.blocks import BLOCK_TYPES

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("llama.cpp")]

ROPE_OF_LLAMA_3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
ROPE_OF_LLAMA_3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 1024}
LONG_ROPE = {"rope_type": "longrope", "long_factor": [2.5] * 32, "short_factor": [1.25] * 32}
HYBRID = {key: value for key, value in LINEAR_ATTENTION.items() if "expert" not in key and "moe" not in key}
MORE_CONFIGS = {
    "llama3": lambda: transformers.LlamaConfig(**SIZES, rope_parameters=ROPE_OF_LLAMA_3, attention_bias=True),
    "mistral": lambda: transformers.MistralConfig(**SIZES),
    "smollm3": lambda: transformers.SmolLM3Config(**SIZES, pad_token_id=0),
    "granite": lambda: transformers.GraniteConfig(**SIZES, logits_scaling=4.0, attention_multiplier=0.1),
    "qwen3": lambda: transformers.Qwen3Config(**SIZES, rope_parameters={"rope_type": "yarn", "factor": 4.0}),
    "qwen2-moe": lambda: transformers.Qwen2MoeConfig(
        **SIZES, num_experts=4, moe_intermediate_size=128, shared_expert_intermediate_size=256
    ),
    "qwen3.5": lambda: transformers.Qwen3_5TextConfig(**SIZES, **HYBRID),
    "qwen3.5-moe": lambda: transformers.Qwen3_5MoeTextConfig(**SIZES, **LINEAR_ATTENTION),
    "gemma": lambda: transformers.GemmaConfig(**SIZES, head_dim=64),
    "gemma2": lambda: transformers.Gemma2Config(**SIZES, head_dim=64),
    "long-phi3": lambda: transformers.Phi3Config(
        **SIZES, pad_token_id=0, eos_token_id=1, rope_parameters=LONG_ROPE, max_position_embeddings=8192
    ),
    "olmoe": lambda: transformers.OlmoeConfig(**SIZES, **EXPERTS, eos_token_id=1),
}
MODELS = [
    *("llama", "mixtral", "gpt-oss", "gpt2", "tied-qwen2", "gemma3", "phi3", "olmo2", "cohere", "granite-moe"),
    *("qwen3-moe", "deepseek-v3", *MORE_CONFIGS),
]
OPTIONS = {"llama3": ["--fuse-qkv"], "qwen3.5-moe": ["--no-mtp", "--fuse-gate-up-exps"]}
UNKNOWN = "olmoe"


def add_a_draft_layer(folder):
    """As Qwen publishes it. transformers builds none."""
    with json_of(folder / "config.json") as config:
        config["mtp_num_hidden_layers"] = 1
    with tensors_of(folder) as tensors:
        for name in [name for name in tensors if ".layers.1." in name]:
            tensors[f"mtp.layers.0.{name.partition('.layers.1.')[2]}"] = tensors[name].flip(0)
        for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            tensors[f"mtp.{name}.weight"] = torch.randn(256).bfloat16() / 5
        tensors["mtp.fc.weight"] = torch.randn(256, 512).bfloat16() / 50


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    need_llama_cpp()
    root = tmp_path_factory.mktemp("converted")
    with pytest.MonkeyPatch.context() as patch:
        for name, config in MORE_CONFIGS.items():
            patch.setitem(CONFIGS, name, config)
        for name in MODELS:
            original(name, root / name)
    with json_of(root / "gpt2/config.json") as config:  # The published config has this key, which the converter needs.
        config["n_ctx"] = config["n_positions"]
    add_a_draft_layer(root / "qwen3.5")
    tokens = {"model": {"vocab": dict.fromkeys(map(str, range(500)), 0)}, "added_tokens": []}
    (root / "gemma3/tokenizer.json").write_text(json.dumps(tokens))
    convert(*((root / name, root / f"{name}.gguf", *OPTIONS.get(name, ())) for name in MODELS))
    return root


@pytest.mark.parametrize("name", MODELS)
def test_each_conversion_is_undone(converted, name):
    program("quantize", converted / f"{name}.gguf", "model.gguf", "Q4_K_M")
    for source in (None, converted / name, converted / f"{name}.gguf"):
        is_unused = (name, source) == (UNKNOWN, converted / name)
        warnings = {("metadata: general.architecture", "no-original")} if is_unused else set()
        assert findings(Path("model.gguf"), source) == (0, warnings)


@pytest.mark.parametrize("name", [name for name in MODELS if name != UNKNOWN])
def test_each_converted_tensor_is_held_against_the_original(converted, name):
    program("quantize", converted / f"{name}.gguf", "model.gguf", "Q4_K_M")
    named = set()
    for are_matrices in (True, False):
        other = Path(shutil.copytree(converted / name, str(are_matrices)))
        with tensors_of(other) as tensors:
            for tensor in (each for each in tensors.values() if (each.ndim > 1) == are_matrices):
                tensor += torch.randn_like(tensor) * tensor.abs().max()
        named |= {module for module, _ in findings(Path("model.gguf"), other)[1]}
    model = model_at(Path("model.gguf"))
    assert named == {model.name_of(module) for module in model.modules if not module.startswith("rope_")}


def test_every_known_conversion_is_tried(converted):
    tried = {model_at(converted / f"{name}.gguf").architecture_name for name in MODELS}
    assert tried == {*CONVERSIONS, UNKNOWN}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The first layers of SmolLM2, converted, and an importance matrix for them."""
    need_llama_cpp()
    root = tmp_path_factory.mktemp("trained")
    source = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    transformers.AutoModelForCausalLM.from_pretrained(source, num_hidden_layers=3).save_pretrained(root / "smol")
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(root / "smol")
    convert((root / "smol", root / "smol.gguf"))
    (root / "text").write_text(" ".join(" ".join(topics.values()).split())[:8000])
    program(
        "imatrix", "-m", root / "smol.gguf", "-f", root / "text", "-o", root / "imatrix.gguf", "--chunks", 2, "-t", 1
    )
    return root


def quantized(trained, type):
    """Only down_proj has rows that the larger blocks divide."""
    program(
        *("quantize", "--imatrix", trained / "imatrix.gguf", "--token-embedding-type", "bf16"),
        *("--tensor-type", f"ffn_down={type.lower()}", trained / "smol.gguf", "model.gguf", "Q4_0", 1),
    )
    assert Checkpoint(Path("model.gguf")).modules["model.layers.1.mlp.down_proj"].tensors["weight"].dtype == type
    return Path("model.gguf")


@pytest.mark.parametrize("type", [name for name in BLOCK_TYPES if not name.startswith("TQ")])
def test_each_type_passes_and_damage_to_it_does_not(trained, type):
    path = quantized(trained, type)
    assert findings(path) == findings(path, trained / "smol") == (0, set())

    def damage(rows):
        blocks = rows.reshape(-1, BLOCK_TYPES[type].sizes[1])[::50]
        blocks[:] ^= (
            np.random.default_rng(0).integers(256, size=blocks.shape, dtype="u1") & ~BLOCK_TYPES[type].kept_bits
        )

    change_bytes(path, "blk.1.ffn_down.weight", damage)
    code, found = findings(path, trained / "smol")
    assert (code, {name for name, _ in found}) == (1, {"blk.1.ffn_down"})


@pytest.mark.parametrize("type", ["TQ1_0", "TQ2_0"])
def test_a_ternary_type_ruins_a_model_that_is_not_ternary(trained, type):
    assert findings(quantized(trained, type), trained / "smol") == (
        1,
        {(f"blk.{layer}.ffn_down", "wrong-scales") for layer in range(3)},
    )


def test_the_parts_that_llama_cpp_splits_off_are_joined(trained):
    program("gguf-split", "--split-max-tensors", 12, "--no-tensor-first-split", quantized(trained, "Q4_K"), "part")
    assert findings(min(Path().glob("part-*")), trained / "smol") == (0, set())
