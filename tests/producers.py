"""Tiny models, and their checkpoints as the real producers write them."""

import contextlib
import copy
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import backend

from samebits.harness.audit.run import AuditRequest, audit

OUTSIDE = Path(sys.prefix) / "producers"
"""Where `make test-slow` installs requirements-producers.txt."""

SIZES = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}
LATENT_ATTENTION = {
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 128,
    "num_mtp_layers": 0,
}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SIZES),
    "wide-llama": lambda: transformers.LlamaConfig(**SIZES | {"hidden_size": 2048}, head_dim=64),
    "mixtral": lambda: transformers.MixtralConfig(**SIZES, **EXPERTS),
    "gpt-oss": lambda: transformers.GptOssConfig(**SIZES, **EXPERTS, head_dim=64),
    "gpt2": lambda: transformers.GPT2Config(vocab_size=512, n_embd=256, n_layer=2, n_head=4, eos_token_id=1),
    "tied-qwen2": lambda: transformers.Qwen2Config(**SIZES, tie_word_embeddings=True),
    "gemma3": lambda: transformers.Gemma3TextConfig(**SIZES, head_dim=64),
    "phi3": lambda: transformers.Phi3Config(**SIZES, pad_token_id=0, eos_token_id=1),
    "olmo2": lambda: transformers.Olmo2Config(**SIZES, eos_token_id=1),
    "cohere": lambda: transformers.CohereConfig(**SIZES, eos_token_id=1),
    "opt": lambda: transformers.OPTConfig(**_without("intermediate_size", "num_key_value_heads"), ffn_dim=384),
    "gpt-neox": lambda: transformers.GPTNeoXConfig(**_without("num_key_value_heads")),
    "granite-moe": lambda: transformers.GraniteMoeConfig(**SIZES, **EXPERTS),
    "qwen3-moe": lambda: transformers.Qwen3MoeConfig(**SIZES, **EXPERTS, moe_intermediate_size=128),
    "qwen3-next": lambda: transformers.Qwen3NextConfig(**SIZES, **LINEAR_ATTENTION),
    "deepseek-v3": lambda: transformers.DeepseekV3Config(**SIZES | LATENT_ATTENTION),
    "vit": lambda: transformers.ViTConfig(**_without("vocab_size", "num_key_value_heads"), image_size=64),
    "llava": lambda: transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**_without("vocab_size", "num_key_value_heads"), image_size=64),
        text_config=transformers.LlamaConfig(**SIZES),
        image_token_index=2,
    ),
}


def _without(*keys):
    return {key: value for key, value in SIZES.items() if key not in keys}


def original(name, folder):
    """Norms and biases get values of their own, as training gives them. Otherwise many faults would not show."""
    torch.manual_seed(0)
    config = CONFIGS[name]()
    model = _class_for(config).from_config(config, dtype=torch.bfloat16)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if parameter.ndim == 1 or key.endswith("bias"):
                parameter += torch.randn(parameter.shape) * (0.02 if key.endswith("bias") else 0.2)
    model.save_pretrained(folder)


def _class_for(config):
    if config.model_type == "vit":
        return transformers.AutoModelForImageClassification
    has_a_tower = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if has_a_tower else transformers.AutoModelForCausalLM


def load(folder, **options):
    config = transformers.AutoConfig.from_pretrained(folder)
    return _class_for(config).from_pretrained(folder, dtype=torch.bfloat16, **options)


@contextlib.contextmanager
def tensors_of(folder):
    """Saves what is changed."""
    with safe_open(folder / "model.safetensors", "pt") as file:
        metadata = file.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    yield tensors
    changed = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(changed, folder / "model.safetensors", metadata)


@contextlib.contextmanager
def json_of(path):
    document = json.loads(path.read_text())
    yield document
    path.write_text(json.dumps(document))


def modelopt(source, folder, config):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    tokens = torch.randint(512, (2, 64), generator=torch.Generator().manual_seed(0))
    settings = copy.deepcopy(getattr(mtq, f"{config}_CFG"))
    export_hf_checkpoint(mtq.quantize(load(source), settings, lambda model: model(tokens)), export_dir=folder)


def compressed_tensors(source, folder, *presets, ignore=()):
    """A second preset is for the MLP. The ranges are taken here, as llm-compressor's observers take them."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = load(source)
    targets = (["Linear"], ["re:.*mlp.*_proj$"])
    groups = {preset: _scheme(preset, each) for preset, each in zip(presets, targets, strict=False)}
    apply_quantization_config(
        model, QuantizationConfig(config_groups=groups, ignore=["lm_head", *ignore]), show_progress=False
    )
    with torch.no_grad():
        for parent in model.modules():
            linear = {name: child for name, child in parent.named_children() if hasattr(child, "weight_scale")}
            for name, module in linear.items():
                fused = [module] if name in ("o_proj", "down_proj") else list(linear.values())[:-1] or [module]
                _observe(module, torch.cat([each.weight.flatten() for each in fused]))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def compressed_tensors_without(source, folder, preset, ignored):
    compressed_tensors(source, folder, preset, ignore=[ignored])


def _scheme(preset, targets):
    """Each width from W2A16 to W7A16 is that of W4A16 with other bits."""
    from compressed_tensors.quantization import preset_name_to_scheme

    narrow = re.fullmatch(r"W([2-7])(A16.*)", preset)
    scheme = preset_name_to_scheme(f"W4{narrow[2]}" if narrow else preset, targets)
    if narrow:
        scheme.weights.num_bits = int(narrow[1])
    return scheme


def _observe(module, fused):
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    inputs = torch.tensor([-4.0]), torch.tensor([4.0])
    scheme = module.quantization_scheme
    if hasattr(module, "weight_global_scale"):
        module.weight_global_scale.copy_(generate_gparam(*fused.aminmax()))
    if hasattr(module, "input_global_scale"):
        module.input_global_scale.copy_(generate_gparam(*inputs))
    if hasattr(module, "input_scale"):
        module.input_scale.copy_(calculate_qparams(*inputs, scheme.input_activations)[0])
    down, across = (*module.weight_scale.shape, 1)[:2]
    tiles = module.weight.view(down, len(module.weight) // down, across, -1)
    ranges = (each.view_as(module.weight_scale) for each in (tiles.amin((1, 3)), tiles.amax((1, 3))))
    scales, zero_points = calculate_qparams(*ranges, scheme.weights, getattr(module, "weight_global_scale", None))
    module.weight_scale.copy_(scales)
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.copy_(zero_points)


def bitsandbytes(source, folder, codebook, *more):
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=codebook,
        bnb_4bit_use_double_quant="nested" in more,
        bnb_4bit_quant_storage="bfloat16" if "bf16" in more else None,
    )
    load(source, quantization_config=settings, device_map="cpu").save_pretrained(folder)


def llm_int8(source, folder):
    settings = transformers.BitsAndBytesConfig(load_in_8bit=True)
    load(source, quantization_config=settings, device_map="cpu").save_pretrained(folder)


def torchao(source, folder, scheme):
    from torchao import quantization as ao
    from torchao.prototype import mx_formats

    def integers(dtype, mapping):
        return ao.IntxWeightOnlyConfig(dtype, ao.PerGroup(32), mapping_type=mapping)

    config = {
        "int8": ao.Int8DynamicActivationInt8WeightConfig(),
        "int4": integers(torch.int4, ao.MappingType.SYMMETRIC),
        "int3": integers(torch.int3, ao.MappingType.ASYMMETRIC),
        "fp8": ao.Float8WeightOnlyConfig(),
        "experts": ao.FqnToConfig({r"re:.*experts\..*_proj": ao.Float8WeightOnlyConfig()}),
        "mxfp8": mx_formats.MXDynamicActivationMXWeightConfig(),
        "nvfp4": mx_formats.NVFP4WeightOnlyConfig(),
    }[scheme]
    load(source, quantization_config=transformers.TorchAoConfig(config), device_map="cpu").save_pretrained(folder)


def mlx(source, folder, mode):
    """MLX's own quantizer, with the names and the config that mlx-lm gives. A number is a width of the affine mode."""
    backend("mlx")
    import mlx.core as mx

    size, bits = {"nvfp4": (16, 4), "mxfp4": (32, 4), "mxfp8": (32, 8)}.get(mode) or (64, int(mode))
    mode = "affine" if mode.isdigit() else mode
    tensors = mx.load(str(source / "model.safetensors"))
    for name in [name for name, tensor in tensors.items() if tensor.ndim == 2]:
        names = (name.replace("weight", role) for role in ("weight", "scales", "biases"))
        tensors |= zip(names, mx.quantize(tensors[name], size, bits, mode=mode), strict=False)
    _configure(source, folder, quantization={"mode": mode, "bits": bits, "group_size": size})
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)


def mlx_lm(source, folder, recipe="nvfp4"):
    """It renames, stacks and splits weights. In nvfp4 experts get global scales, and in mxfp4 routers are affine."""
    assert OUTSIDE.exists(), "run make test-slow"
    backend("mlx")
    sys.path.append(str(OUTSIDE))
    from mlx_lm import utils
    from mlx_lm.convert import mixed_quant_predicate_builder

    rope = json.loads((source / "config.json").read_text())["rope_parameters"]  # It looks for these at the top.
    model, config = utils.load_model(source, model_config=rope if "rope_theta" in rope else {})
    options = {"mode": recipe}
    if recipe == "nvfp4":
        options |= {"quant_predicate": lambda *_: True, "global_scale": True}
    elif recipe.startswith("mixed"):
        options = {"quant_predicate": mixed_quant_predicate_builder(recipe, model)}
    model, config = utils.quantize_model(model, config, None, None, **options)
    utils.save_model(folder, model)
    utils.save_config(config, folder / "config.json")


def deepseek(source, folder):
    """The step by which transformers quantizes. It writes such a folder only on a GPU."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    step = Fp8Quantize(SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config()))
    tensors = load_file(source / "model.safetensors")
    tensors |= step.convert({name: tensor for name, tensor in tensors.items() if "_proj" in name})
    _configure(source, folder, quantization_config=settings)
    save_file(tensors, folder / "model.safetensors")


def gpt_oss(source, folder):
    """No producer writes this format on a CPU. The bits are torchao's, laid out for transformers' loader."""
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors = load_file(source / "model.safetensors")
    for name in [name for name, tensor in tensors.items() if tensor.ndim == 3]:
        weight = tensors.pop(name)
        scales, codes = to_mx(weight.transpose(1, 2).contiguous(), torch.float4_e2m1fn_x2, 32)
        blocks, scales = codes.view(torch.uint8).unflatten(-1, (-1, 16)), scales.view(torch.uint8)
        assert (convert_moe_packed_tensors(blocks, scales) - weight).norm() < 0.15 * weight.norm()
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    excluded = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    _configure(source, folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": excluded})
    save_file(tensors, folder / "model.safetensors")


def _configure(source, folder, **settings):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | settings))


PRODUCERS = {
    each.__name__: each
    for each in (modelopt, compressed_tensors, bitsandbytes, llm_int8, torchao, mlx, mlx_lm, deepseek, gpt_oss)
} | {"compressed_tensors_without": compressed_tensors_without}


class Shelf:
    """Makes each folder once. A checkpoint's name is its model, its producer and that one's arguments."""

    def __init__(self, root):
        self.root = root

    def __getitem__(self, name):
        folder = self.root / name
        if not folder.exists():
            model, *making = name.split(" ")
            if making:
                PRODUCERS[making[0]](self[model], folder, *making[1:])
            else:
                original(model, folder)
        return folder

    def compressed(self, names, script="compressor.py"):
        """Each name is a model and the words of one of the script's methods. One process makes them all."""
        assert OUTSIDE.exists(), "run make test-slow"
        jobs = [(self[name.split()[0]], self.root / name, name.partition(" ")[2]) for name in names]
        command = [sys.executable, Path(__file__).with_name(script), *(word for job in jobs for word in job)]
        finished = subprocess.run(
            command, cwd=self.root, env=os.environ | {"PYTHONPATH": str(OUTSIDE)}, capture_output=True, text=True
        )
        assert finished.returncode == 0, finished.stderr[-2000:]

    def copy_of(self, name, place="checkpoint"):
        return Path(shutil.copytree(self[name], place))


def findings(folder, original=None):
    """The exit code, and each module with each of its causes."""
    run = audit(AuditRequest(folder, original))
    return run.exit_code, {(result.case, cause.id) for result in run.results for cause in result.causes}


def causes(folder, original=None):
    code, found = findings(folder, original)
    return code, {cause for _, cause in found}
