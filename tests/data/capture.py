"""Remakes native-outputs.safetensors on a GPU that runs the libraries: python tests/data/capture.py"""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from samebits.backends import Recipe, registry
from samebits.cases.case import Case
from samebits.harness.storage import environment

# Shapes are small, and chosen so that each layout has padding and more than one tile.
CAPTURES = [
    ("transformer_engine", "fp8:block=1x128", "normal/5x384/bf16/0"),
    ("transformer_engine", "fp8:block=128x128,pow2=true", "spread/130x200/bf16/0"),
    ("transformer_engine", "fp8:block=128x1,element=e5m2", "normal/256x33/fp32/0"),
    ("transformer_engine", "fp8:block=tensor", "normal/2x3x64/fp16/0"),
    ("transformer_engine", "fp8-experts", "normal/384x33/e4m3/0/tokens=1+0+2"),
    ("flashinfer", "fp8", "normal/5x384/bf16/0"),
    ("flashinfer", "fp8:pow2=true,element=e5m2", "spread/5x384/fp16/0"),
    ("flashinfer_host", "mxfp8:rule=rceil", "spread/130x160/fp32/0/layout=128x4"),
    ("flashinfer_host", "mxfp8:rule=rceil", "spread/3x160/fp32/0/layout=linear"),
    ("bitsandbytes", "codebook:block=64", "normal/7x101/fp32/0"),
    ("bitsandbytes", "codebook:map=fp8-e4m3,block=64,nested=true", "normal/70x101/fp32/0"),
    ("bitsandbytes", "codebook:map=nf4", "normal/7x101/bf16/0"),
    ("bitsandbytes", "codebook:map=fp4,nested=true", "normal/170x101/bf16/0"),
    ("fouroversix_triton", "nvfp4:rule=mse", "normal/130x80/bf16/0"),
    ("fouroversix_triton", "nvfp4:block=16x16", "outliers/40x80/bf16/0"),
    ("torchao_triton", "fp8:block=1x128", "normal/5x384/bf16/0"),
    ("torchao_triton", "fp8:block=128x1", "normal/256x128/bf16/0"),
    ("torchao_triton", "fp8:block=128x128", "outliers/256x384/bf16/0"),
    ("inhouse_cuda", "nvfp4:rule=mae", "normal/130x80/bf16/0/layout=128x4"),
    ("inhouse_cuda", "fp8-experts:pow2=true", "normal/384x33/e4m3/0/tokens=1+0+2"),
]

tensors, versions = {}, {}
for number, (name, recipe, case) in enumerate(CAPTURES):
    backend = registry.load(name)
    versions[name] = backend.availability().version
    for field, value in backend.native(Case.parse(case).task(Recipe.parse(recipe), backend.device)).items():
        parts = (
            {f"/{expert}": part for expert, part in enumerate(value)}
            if isinstance(value, list | tuple)
            else {"": value}
        )
        for suffix, part in parts.items():
            if part is not None:
                tensors[f"{number}/{field}{suffix}"] = part.to("cpu", copy=True, memory_format=torch.contiguous_format)
about = {"captures": CAPTURES, "versions": versions, "environment": environment()}
save_file(tensors, Path(__file__).with_name("native-outputs.safetensors"), {"about": json.dumps(about)})
