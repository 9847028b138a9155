"""Ways to damage a checkpoint of SmolLM2. Many are mild, so that some copies lie near the line."""

from functools import partial

import torch
from safetensors.torch import load_file

from .copies import CompressedTensors, Inapplicable, times

MIDDLE = "model.layers.11."
"""This layer makes the model's massive activations."""


def zeroed(tensor, index):
    tensor[index] = 0
    return tensor


def in_llama_cpp_order(weight, _):
    return weight.view(-1, 2, 32, weight.shape[1]).transpose(1, 2).reshape(weight.shape)


def without_greatest(weight, _, kept):
    weight.view(-1)[weight.abs().flatten().topk(4).indices] *= kept
    return weight


def with_random_bytes(data, share):
    return torch.where(torch.rand(data.shape) < share, torch.randint_like(data, 256), data)


def of_rank(rank, weight, error):
    noise = torch.randn(len(weight), rank) @ torch.randn(rank, weight.shape[1]) / rank**0.5
    return weight + 2 * error * noise


def swap_modules(copy, one, other):
    for name in [name for name in copy.tensors if one in name and name.replace(one, other) in copy.tensors]:
        twin = name.replace(one, other)
        copy.tensors[name], copy.tensors[twin] = copy.tensors[twin], copy.tensors[name]


def drop(copy, part):
    copy.tensors = {name: tensor for name, tensor in copy.tensors.items() if part not in name}


def original_norms(copy):
    """Where they are the original's already, the weights get the factors instead."""
    original = load_file(copy.original / "model.safetensors")
    norms = {name: each.to(copy.tensors[name].dtype) for name, each in original.items() if "layernorm" in name}
    if all(torch.equal(tensor, copy.tensors[name]) for name, tensor in norms.items()):
        copy.requantize(lambda weight, _: weight * (torch.randn(weight.shape[1]) * 0.7).exp(), "self_attn")
    copy.tensors |= norms


def cancelling_factors(copy):
    """They are at most 1, so that the scales still cover the weights."""
    for layer in range(copy.config["num_hidden_layers"]):
        factors = (-torch.randn(copy.config["hidden_size"]).abs() * 1.5).exp()
        for module in ("gate_proj", "up_proj"):
            copy.requantize(lambda weight, _, factors=factors: weight * factors, f".{layer}.mlp.{module}")
        copy.change(f".{layer}.post_attention", "weight", lambda norm, factors=factors: (norm / factors).to(norm.dtype))


def a_hole(copy):
    def holed(table):
        zeroed(table.view(torch.uint8).flatten(), slice(200_002, 4_400_000))
        return table

    copy.change("embed_tokens", "weight", holed)


def rolled(tensor, axis=0):
    """By one place, in any dtype."""
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.itemsize]
    return tensor.view(integers).roll(1, axis).view(tensor.dtype)


def next_rows_scales(copy):
    """A tensor's one scale is tripled instead."""
    copy.change("", copy.scales, lambda each: rolled(each, copy.axis_of_rows) if each.numel() > 1 else times(each, 3))


def lower_zero_points(copy):
    """As when GPTQ's two formats are confused. Words hold eight of them."""
    copy.change("", copy.zero_points, lambda points: points - (0x11111111 if points.dtype == torch.int32 else 1))


def settings(**values):
    return lambda copy: copy.configure(**values)


def rotations(copy):
    """Declared ones are forgotten. Where there is none, one is declared."""
    if not isinstance(copy, CompressedTensors):
        raise Inapplicable
    config = copy.config["quantization_config"]
    use = {"targets": ["re:.*down_proj$"], "location": "input", "inverse": False, "ignore": []}
    declared = {"config_groups": {"R4": {"type": "hadamard", "head_dim": 64, "apply": [use]}}}
    config["transform_config"] = {} if config.get("transform_config") else declared


def codes(how, within=""):
    return lambda copy: copy.change_codes(how, within)


def values(how, within="", scales=1.0):
    return lambda copy: copy.requantize(how, within, scales)


def tensors(within, ending, how):
    return lambda copy: copy.change(within, ending, how)


def scales_times(factor, within=""):
    return lambda copy: copy.change(within, copy.scales, partial(times, factor=factor))


DAMAGES = {
    "random codes": codes(partial(with_random_bytes, share=1)),
    "1% of bytes random": codes(partial(with_random_bytes, share=0.01)),
    "0.1% of bytes random": codes(partial(with_random_bytes, share=0.001)),
    "one weight's codes random": codes(partial(with_random_bytes, share=1), MIDDLE + "mlp.down_proj"),
    "nibbles swapped": codes(lambda data: (data >> 4) | (data << 4)),
    "bytes shifted by one": codes(lambda data: data.roll(1, dims=1)),
    "signs lost": values(lambda weight, _: weight.abs()),
    "noise of 0.1": values(lambda weight, error: weight + error * torch.randn_like(weight)),
    "noise of 0.15": values(lambda weight, error: weight + 1.5 * error * torch.randn_like(weight)),
    "noise of 0.2": values(lambda weight, error: weight + 2 * error * torch.randn_like(weight)),
    "noise of rank 1": values(partial(of_rank, 1)),
    "noise of rank 16": values(partial(of_rank, 16)),
    "biased downwards": values(lambda weight, error: weight - 1.5 * error),
    "last sixteenth of rows zero": values(lambda weight, _: zeroed(weight, slice(-len(weight) // 16, None))),
    "last 64 columns zero": values(lambda weight, _: zeroed(weight, (..., slice(-64, None)))),
    "one row zero": values(lambda weight, _: zeroed(weight, 507), MIDDLE + "mlp.down_proj"),
    "one column zero": values(lambda weight, _: zeroed(weight, (..., 1229)), MIDDLE + "mlp.down_proj"),
    "greatest elements zero": values(partial(without_greatest, kept=0), "down_proj"),
    "greatest elements halved": values(partial(without_greatest, kept=0.5), "down_proj"),
    "smallest third pruned": values(lambda weight, error: weight * (weight.abs() > 4.3 * error)),
    "q and k in llama.cpp's order": lambda copy: [
        copy.requantize(in_llama_cpp_order, each) for each in ("q_proj", "k_proj")
    ],
    "clipped to a half": values(lambda weight, _: weight, scales=0.5),
    "clipped to 0.7": values(lambda weight, _: weight, scales=0.7),
    "scales twice too coarse": values(lambda weight, _: weight, scales=2),
    "scales times 2": scales_times(2),
    "scales times 0.9": scales_times(0.9),
    "one weight's scales times 16": scales_times(16, MIDDLE + "mlp.up_proj"),
    "scales of the next row": next_rows_scales,
    "zero points off by one": lower_zero_points,
    "gate and up swapped": lambda copy: swap_modules(copy, "gate_proj", "up_proj"),
    "two layers swapped": lambda copy: swap_modules(copy, MIDDLE, "model.layers.12."),
    "smoothing not folded": original_norms,
    "random factors that cancel": cancelling_factors,
    "norms plus one": tensors("layernorm", "weight", lambda norm: norm + 1),
    "norms zero": tensors("layernorm", "weight", torch.zeros_like),
    "one norm doubled": tensors(MIDDLE + "post_attention", "weight", lambda norm: norm * 2),
    "final norm doubled": tensors("model.norm", "weight", lambda norm: norm * 2),
    "a hole in the embedding": a_hole,
    "embedding off by a row": tensors("embed_tokens", "", rolled),
    "no final norm": lambda copy: drop(copy, "model.norm"),
    "no embedding": lambda copy: drop(copy, "embed_tokens"),
    "a layer missing": lambda copy: drop(copy, MIDDLE),
    "rope_theta of 100": settings(rope_theta=100, rope_parameters={"rope_theta": 100, "rope_type": "default"}),
    "eps of 0.1": settings(rms_norm_eps=0.1),
    "ReLU for SiLU": settings(hidden_act="relu"),
    "two layers fewer": settings(num_hidden_layers=28),
    "tying flipped": lambda copy: copy.configure(tie_word_embeddings=not copy.config.get("tie_word_embeddings")),
    "rotation misdeclared": rotations,
    "input scales over 100": tensors("", "input_scale", partial(times, factor=0.01)),
    "down_proj's input scales over 448": tensors("down_proj", "input_scale", partial(times, factor=1 / 448)),
    "input scales inverted": tensors("", "input_scale", torch.reciprocal),
}
