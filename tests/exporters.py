"""Checkpoints by auto-round, GPTQModel and Quark. Like compressor.py, it runs as a script of its own.

python exporters.py ORIGINAL FOLDER "gptqmodel act-order" [ORIGINAL FOLDER METHOD]...
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers

GROUP = 64
FIRST_OUTPUT = "model.layers.0.self_attn.o_proj"

AUTO_ROUND = {
    "asymmetric": {"sym": False},
    "tuned": {"iters": 20},
    "mixed": {"layer_config": {"lm_head": {"bits": 8}, "down_proj": {"bits": 8}, FIRST_OUTPUT: {"bits": 16}}},
    "sparing": {"layer_config": {FIRST_OUTPUT: {"bits": 16}}},
    **{f"int{bits}": {"bits": bits, "group_size": 32} for bits in (2, 3)},
    "int5": {"layer_config": {"down_proj": {"bits": 5}}},
    **{scheme: {"scheme": scheme, "group_size": None} for scheme in ("MXFP4", "NVFP4", "FP8_STATIC", "FP8_BLOCK")},
}
GPTQMODEL = {
    "act-order": {"desc_act": True},
    "asymmetric": {"sym": False},
    "gptaq": {"gptaq": {"alpha": 0.25}},
    "v2": {"format": "gptq_v2"},
    "dynamic": {"lm_head": True, "dynamic": {f"-:{FIRST_OUTPUT}": {}, "+:.*down_proj": {"bits": 8, "group_size": 32}}},
    **{f"int{bits}": {"bits": bits, "group_size": 32} for bits in (2, 3, 6, 7)},
}
QUARK = {"order": {"pack_method": "order"}, "rotated": {"algorithm": "rotation"}, "head": {"exclude_layers": []}}


def tokens():
    return torch.randint(3, 512, (8, 128), generator=torch.Generator().manual_seed(0))


def tokenizer():
    """The producers ask for one, although they are given tokens."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(number): number for number in range(512)}, "0"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")


def settings(table, words):
    return {"group_size": GROUP} | {key: value for word in words for key, value in table[word].items()}


def auto_round(original, folder, format, *words):
    from auto_round import AutoRound

    model = transformers.AutoModelForCausalLM.from_pretrained(original, dtype=torch.bfloat16)
    calibration = {"dataset": list(tokens()[:, None]), "nsamples": 8, "seqlen": 128, "batch_size": 1, "iters": 0}
    rounder = AutoRound(model, tokenizer(), enable_torch_compile=False, **calibration | settings(AUTO_ROUND, words))
    with tempfile.TemporaryDirectory() as outer:  # It names a folder of its own within this one.
        rounder.quantize_and_save(outer, format=format)
        shutil.copytree(next(Path(outer).rglob("config.json")).parent, folder)


def gptqmodel(original, folder, *words):
    os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # With fewer, which is its default on two cores, it does not start.
    from gptqmodel import GPTQModel, QuantizeConfig

    config = QuantizeConfig(device="cpu", offload_to_disk=False, pack_impl="original", **settings(GPTQMODEL, words))
    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree(original, copy, dirs_exist_ok=True)
        tokenizer().save_pretrained(copy)
        model = GPTQModel.load(copy, config)
        model.quantize([{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in tokens()])
        model.save(folder)


def quark(original, folder, scheme, *words):
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors

    model = transformers.AutoModelForCausalLM.from_pretrained(original, dtype=torch.bfloat16)
    template = LLMTemplate.get(model.config.model_type)
    options = {key: value for word in words for key, value in QUARK[word].items()}
    pack_method = options.pop("pack_method", "reorder")
    config = template.get_config(scheme, kv_cache_scheme="fp8" if scheme == "fp8" else None, **options)
    for method in config.algo_config or ():
        method.r2 = True
    quantizer = ModelQuantizer(config)
    model = quantizer.freeze(quantizer.quantize_model(model, torch.utils.data.DataLoader(tokens())))
    export_safetensors(model, folder, pack_method=pack_method)


if __name__ == "__main__":
    for start in range(1, len(sys.argv), 3):
        original, folder, method = sys.argv[start : start + 3]
        producer, *words = method.split()
        {"auto_round": auto_round, "gptqmodel": gptqmodel, "quark": quark}[producer](original, folder, *words)
