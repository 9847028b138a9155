"""The checkpoints that the benchmark starts from. As a script it makes one: ORIGINAL FOLDER METHOD."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from .copies import Awq, Bitsandbytes, CompressedTensors, Copy, Gguf, Gptq, Mlx, Quark, Torchao


class Method(NamedTuple):
    make: Callable[[Path, Path], object]
    copy: type[Copy]
    is_damaged: bool = True


def by_llm_compressor(*methods, is_damaged=True):
    def make(original, folder, method):
        from compressor import compress

        compress(original, folder, method)

    return {method: Method(partial(make, method=method), CompressedTensors, is_damaged) for method in methods}


def by_auto_round(original, folder, format, **settings):
    from auto_round import AutoRound
    from compressor import GROUP, calibration

    model = transformers.AutoModelForCausalLM.from_pretrained(original, dtype=torch.bfloat16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(original)
    data = {"dataset": [row["input_ids"] for row in calibration(original, 8, 128)], "nsamples": 8, "seqlen": 128}
    settings |= {"group_size": GROUP, "batch_size": 1, "device_map": "cpu", "enable_torch_compile": False}
    with tempfile.TemporaryDirectory() as scratch:
        AutoRound(model, tokenizer, **data, **settings).quantize_and_save(scratch, format=format)
        shutil.move(next(Path(scratch).rglob("config.json")).parent, folder)


def by_gptqmodel(original, folder):
    os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # With fewer it does not start.
    from compressor import GROUP, calibration
    from gptqmodel import GPTQModel, QuantizeConfig

    settings = QuantizeConfig(bits=4, group_size=GROUP, device="cpu", offload_to_disk=False)
    model = GPTQModel.load(str(original), settings, dtype=torch.float32)
    model.quantize(calibration(original, 8).dataset, batch_size=1)
    model.save(str(folder))


def by_quark(original, folder):
    from exporters import quark

    quark(original, folder, "uint4_wo_64")


def by_transformers(original, folder, settings):
    options = {"dtype": torch.bfloat16, "device_map": "cpu", "quantization_config": settings}
    transformers.AutoModelForCausalLM.from_pretrained(original, **options).save_pretrained(folder)


def by_bitsandbytes(original, folder):
    by_transformers(original, folder, transformers.BitsAndBytesConfig(load_in_8bit=True))


def by_torchao(original, folder):
    from torchao.quantization import IntxWeightOnlyConfig, PerGroup

    settings = IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=PerGroup(32))
    by_transformers(original, folder, transformers.TorchAoConfig(settings))


def by_mlx_lm(original, folder):
    from mlx_lm import convert

    convert(str(original), str(folder), quantize=True, q_bits=4, q_group_size=64)


def by_llama_cpp(original, folder, type):
    from llama_cpp_files import convert, program

    folder.mkdir()
    convert((original, folder / "original.gguf"))
    program("quantize", folder / "original.gguf", folder / "model.gguf", type, 1)
    (folder / "original.gguf").unlink()


METHODS = {
    **by_llm_compressor("FP8", "NVFP4A16", "MXFP4A16", "W4A16", "W3A16", "gptq W4A16", "awq W4A16_ASYM"),
    **by_llm_compressor("smoothquant W8A8", "awq gptq W4A16", "smoothquant gptq W8A8", "spinquant W4A16"),
    "GPTQModel": Method(by_gptqmodel, Gptq),
    "auto-round": Method(partial(by_auto_round, format="auto_round", iters=20), Gptq),
    "auto-round AWQ": Method(partial(by_auto_round, format="auto_awq", iters=0, sym=False), Awq),
    "Quark": Method(by_quark, Quark),
    "MLX": Method(by_mlx_lm, Mlx),
    "torchao": Method(by_torchao, Torchao),
    "bitsandbytes": Method(by_bitsandbytes, Bitsandbytes),
    "Q4_0": Method(partial(by_llama_cpp, type="Q4_0"), Gguf),
    "Q4_K_M": Method(partial(by_llama_cpp, type="Q4_K_M"), Gguf),
    **by_llm_compressor("FP8_DYNAMIC", "mse W4A16", "mse W8A16", "smoothquant W4A16", is_damaged=False),
    **by_llm_compressor("gptq NVFP4A16", "gptq FP8_DYNAMIC", "gptq W8A16", is_damaged=False),
    **by_llm_compressor("random-spinquant W4A16", "running-spinquant gptq W4A16", "quip W4A16", is_damaged=False),
}


def folder_of(root, method):
    return root / method.replace(" ", "-")


def produce(root, original, method):
    """In a process of its own, since producers patch the libraries that they use, and leave logs where they run."""
    if not (folder := folder_of(root, method)).exists():
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            command = [sys.executable, "-m", __spec__.name, original.absolute(), "checkpoint", method]
            variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
            finished = subprocess.run(command, cwd=scratch, env=variables, capture_output=True, text=True)
            if finished.returncode:
                sys.exit(f"{method}: {finished.stderr[-2000:]}")
            Path(scratch, "checkpoint").rename(folder)


if __name__ == "__main__":
    METHODS[sys.argv[3]].make(Path(sys.argv[1]), Path(sys.argv[2]))
