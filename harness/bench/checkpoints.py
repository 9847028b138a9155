"""A model of Llama 3's proportions with random weights, and its checkpoints in three formats."""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from ...backends import reference
from ...backends.native.layouts import PACKINGS
from ...backends.spec import Recipe, Task

Roles = dict[str, Tensor]

_DISTINCT_ROWS = 256
"""A matrix repeats these, so that it is quick to make. It takes as long to audit."""
_GROUP = 128


def _nvfp4(x: Tensor) -> Roles:
    task = Task(Recipe.parse("nvfp4"), x)
    output = reference.quantize(task, {})
    return {
        "weight": PACKINGS["low"].pack(output.codes, 4),
        "weight_scale": output.scales.view(torch.float8_e4m3fn),
        "weight_scale_2": task.amaxes.squeeze() / task.recipe.numerator,
    }


def _fp8(x: Tensor) -> Roles:
    output = reference.quantize(Task(Recipe.parse("fp8:block=128x128"), x), {})
    return {"weight": output.codes.view(torch.float8_e4m3fn), "weight_scale_inv": output.scales}


def _gptq(x: Tensor) -> Roles:
    """With its columns in another order, and with the same correlated inputs for every group."""
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(x.shape[1], generator=generator)
    inputs = torch.randn(2 * _GROUP, _GROUP, generator=generator)
    spread = torch.linalg.cholesky(torch.linalg.inv(inputs.T @ inputs), upper=True)
    groups = x[:, order].float().view(-1, _GROUP)
    scales = (groups.abs().amax(dim=1) / 7.5).half()
    codes = torch.empty_like(groups)
    for column in range(_GROUP):
        codes[:, column] = (groups[:, column] / scales).round().clamp(-8, 7)
        errors = (groups[:, column] - codes[:, column] * scales) / spread[column, column]
        groups.addr_(errors, spread[column], alpha=-1)
    unsigned = (codes + 8).to(torch.uint8).view(x.shape)[:, order.argsort()]
    return {
        "qweight": PACKINGS["int32"].pack(unsigned, 4).T,
        "scales": scales.view(len(x), -1).T,
        "qzeros": torch.full((x.shape[1] // _GROUP, len(x) // 8), 0x77777777, dtype=torch.int32),
        "g_idx": (order.argsort() // _GROUP).int(),
    }


FORMATS: dict[str, tuple[Callable[[Tensor], Roles], dict[str, object] | None]] = {
    "original": (lambda x: {"weight": x}, None),
    "FP8": (_fp8, {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": ["lm_head"]}),
    "NVFP4": (_nvfp4, {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4", "ignore": ["lm_head"]}),
    "GPTQ": (_gptq, {"quant_method": "gptq", "bits": 4, "group_size": _GROUP, "sym": True, "desc_act": True}),
}


def write_model(
    folder: Path, format: str, width: int, layers: int, damage: Callable[[Tensor], Tensor] = lambda codes: codes
) -> Path:
    """`width` is a multiple of 1,024. With 4,096 and 32 layers, the original has 16 GB. `damage` changes bytes."""
    quantize, settings = FORMATS[format]
    inner, vocabulary, values = (
        7 * width // 2,
        width * layers * 125 // 128 // _DISTINCT_ROWS * _DISTINCT_ROWS,
        width // 4,
    )
    shapes = {
        **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (width, width)),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (values, width)),
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (inner, width)),
        "mlp.down_proj": (width, inner),
    }
    layer = {f"{norm}_layernorm.weight": torch.ones(width).bfloat16() for norm in ("input", "post_attention")}
    for seed, (name, (rows, columns)) in enumerate(shapes.items()):
        for role, tensor in quantize(_random(columns, seed)).items():
            is_codes = role in ("weight", "qweight")
            tensor = tensor.clone(memory_format=torch.contiguous_format)
            tensor = damage(tensor.view(torch.uint8)).view(tensor.dtype) if is_codes else tensor
            copies = [tensor] * (rows // _DISTINCT_ROWS)
            layer[f"{name}.{role}"] = torch.cat(copies, int(format == "GPTQ")) if tensor.ndim == 2 else tensor

    folder.mkdir(parents=True)
    for number in range(layers):
        save_file(
            {f"model.layers.{number}.{name}": each for name, each in layer.items()}, folder / f"{number}.safetensors"
        )
    table = _random(width, len(shapes)).repeat(vocabulary // _DISTINCT_ROWS, 1)
    save_file({"lm_head.weight": table}, folder / "head.safetensors")
    ends = {"model.embed_tokens.weight": table, "model.norm.weight": torch.ones(width).bfloat16()}
    save_file(ends, folder / "ends.safetensors")
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": width // 128,
        "num_key_value_heads": values // 128,
        **({"quantization_config": settings} if settings else {}),
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _random(columns: int, seed: int) -> Tensor:
    return (torch.randn(_DISTINCT_ROWS, columns, generator=torch.Generator().manual_seed(seed)) / 50).bfloat16()
