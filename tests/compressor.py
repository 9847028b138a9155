"""Checkpoints by llm-compressor. It pins other libraries than the tests do, so it runs as a script of its own.

python compressor.py ORIGINAL FOLDER "awq gptq W4A16" [ORIGINAL FOLDER METHOD]...
"""

import sys
from functools import partial
from pydoc_data.topics import topics

import torch
import transformers
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.autoround import AutoRoundModifier
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform import QuIPModifier, SpinQuantModifier
from llmcompressor.modifiers.transform.awq import AWQModifier
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier

GROUP = 64
"""SmolLM2 is 576 wide, which groups of 128 do not divide."""

STEPS = {
    "smoothquant": lambda: SmoothQuantModifier(smoothing_strength=0.8),
    "awq": lambda: AWQModifier(n_grid=8),
    "spinquant": lambda: SpinQuantModifier(rotations=["R1", "R2"], transform_block_size=GROUP),
    "running-spinquant": lambda: SpinQuantModifier(rotations=["R1", "R2", "R4"], transform_block_size=GROUP),
    "random-spinquant": lambda: SpinQuantModifier(rotations=["R1", "R2"], transform_type="random-hadamard"),
    "quip": lambda: QuIPModifier(transform_type="random-hadamard", transform_block_size=GROUP, ignore="lm_head"),
}
ROUNDINGS = {"gptq": GPTQModifier, "autoround": partial(AutoRoundModifier, batch_size=1, enable_torch_compile=False)}


def calibration(original, samples=4, length=256):
    """Python's language reference, which every installation has. A model with no tokenizer gets random tokens."""
    config = transformers.AutoConfig.from_pretrained(original).get_text_config()
    if config.vocab_size < 1024:
        tokens = torch.randint(3, config.vocab_size, (samples * length,), generator=torch.Generator().manual_seed(0))
    else:
        text = " ".join(" ".join(topics.values()).split())[: 8 * samples * length]
        tokens = transformers.AutoTokenizer.from_pretrained(original)(text, return_tensors="pt").input_ids[0]
    rows = tokens[: samples * length].view(samples, length)
    return torch.utils.data.DataLoader([{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in rows])


def recipe(words):
    *steps, preset = words
    scheme = preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.group_size == 128:
        scheme.weights.group_size = GROUP
    if "mse" in steps:
        scheme.weights.observer = "mse"
    rounding = next((ROUNDINGS[step] for step in steps if step in ROUNDINGS), QuantizationModifier)
    last = rounding(config_groups={"group_0": scheme}, ignore=["lm_head", "re:.*(gate|router)$", "re:.*vision_tower.*"])
    return [*(STEPS[step]() for step in steps if step in STEPS), last]


def compress(original, folder, method):
    words = method.split()
    has_a_tower = hasattr(transformers.AutoConfig.from_pretrained(original), "vision_config")
    auto = transformers.AutoModelForImageTextToText if has_a_tower else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(original, dtype=torch.bfloat16)
    needs_data = {*ROUNDINGS, "awq", "smoothquant", "NVFP4", "FP8"} & set(words)
    if not torch.accelerator.is_available():
        torch.Tensor.pin_memory = lambda tensor: tensor  # AWQ asks for it, and it changes no value.
    data = calibration(original) if needs_data else None
    oneshot(model=model, recipe=recipe(words), dataset=data, processor=object())
    model.save_pretrained(folder, save_compressed=True)


if __name__ == "__main__":
    for start in range(1, len(sys.argv), 3):
        compress(*sys.argv[start : start + 3])
