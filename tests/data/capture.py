"""Remakes the captures of the libraries' native outputs, on a Hopper GPU that runs them.

python tests/data/capture.py              writes native-outputs.safetensors
python tests/data/capture.py blackwell    writes emulated-outputs.safetensors, once the libraries are prepared
"""

import json
import os
import sys
from pathlib import Path

from samebits.harness.emulation import launch, worker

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
    ("transformer_engine", "fp8:block=tensor,scale=given", "normal/5x48/bf16/0"),
    ("bitsandbytes", "int8", "rows/5x72/fp16/0"),
    ("vllm", "fp8:block=row", "rows/5x72/bf16/0"),
    ("vllm", "fp8:block=tensor", "normal/5x72/fp16/0"),
    ("vllm", "fp8:block=1x128,scale=given", "rows/5x256/bf16/0"),
    ("vllm", "fp8:block=1x64,pow2=true", "spread/5x192/bf16/0"),
    ("vllm", "int8", "rows/5x72/bf16/0"),
    ("vllm", "int8:rule=minmax", "normal/9x72/bf16/0"),
    ("vllm", "fp8:before=silu-mul", "normal/5x256/bf16/0"),
    ("vllm", "fp8:block=tensor,scale=given,before=silu-mul", "normal/5x72/fp16/0"),
    ("vllm", "fp8:block=row,before=rmsnorm", "normal/5x72/bf16/0"),
    ("vllm", "fp8:before=rmsnorm", "normal/5x256/bf16/0"),
    ("flashinfer", "fp8:block=tensor,scale=given,before=rmsnorm", "normal/5x72/bf16/0"),
    ("fouroversix_triton", "nvfp4:block=16x1,before=hadamard", "normal/48x80/bf16/0"),
    ("inhouse_cuda", "nvfp4:rule=mae", "normal/130x80/bf16/0/layout=128x4"),
    ("inhouse_cuda", "fp8-experts:pow2=true", "normal/384x33/e4m3/0/tokens=1+0+2"),
]

EMULATED_CAPTURES = [
    ("fouroversix_cuda", "nvfp4:rule=mse", "normal/130x128/bf16/0"),
    ("fouroversix_cuda", "nvfp4:block=16x16", "outliers/48x64/fp16/0"),
    ("fouroversix_triton", "nvfp4:rule=mae", "signed-zeros/40x80/bf16/0"),
    ("transformer_engine", "nvfp4", "spread/64x96/bf16/0"),
    ("transformer_engine", "nvfp4:block=16x16", "outliers/64x96/bf16/0"),
    ("transformer_engine", "nvfp4:rule=mse", "normal/48x80/fp32/0"),
    ("transformer_engine", "mxfp8:rule=rceil", "spread/64x96/bf16/0"),
    ("transformer_engine", "mxfp8:rule=rceil,element=e5m2", "normal/32x128/fp16/0"),
    ("flashinfer", "nvfp4", "normal/130x80/bf16/0"),
    ("flashinfer", "nvfp4:rule=mae", "normal/9x80/fp16/0/layout=8x4"),
    ("flashinfer", "mxfp4:rule=rceil", "spread/3x160/bf16/0/layout=linear"),
    ("flashinfer", "mxfp8:rule=rceil", "spread/130x96/bf16/0/layout=128x4/align=128"),
    ("flashinfer", "mxfp8:rule=rceil", "normal/3x160/fp16/0/layout=linear/align=64"),
    ("transformer_engine", "nvfp4:block=16x1", "spread/64x96/bf16/0"),
    ("transformer_engine", "nvfp4:scale=row", "rows/32x96/bf16/0"),
    ("transformer_engine", "mxfp8:rule=rceil,block=32x1", "spread/64x96/bf16/0"),
    ("flashinfer", "nvfp4:scale=row", "rows/9x80/bf16/0"),
    ("flashinfer", "nvfp4:scale=given,experts=masked", "rows/3x9x64/bf16/0"),
    ("flashinfer", "nvfp4:scale=given,experts=masked,before=silu-mul", "rows/3x9x64/bf16/0"),
    ("flashinfer", "mxfp8:rule=rceil,experts=masked,before=silu-mul", "rows/3x9x160/bf16/0"),
    ("torchao_triton", "mxfp8:rule=rceil,block=32x1", "spread/128x128/bf16/0"),
    ("inhouse_cuda", "nvfp4:rule=mse", "ties/9x80/bf16/0"),
]


def capture(captures, file, emulated=None):
    import torch  # After emulation has started, if it is to.
    from safetensors.torch import save_file

    from samebits.backends import Recipe, registry
    from samebits.backends.machine.environment import describe_environment
    from samebits.cases.case import Case

    tensors, versions = {}, {}
    for number, (name, recipe, case) in enumerate(captures):
        backend = registry.load(name)
        versions[name] = backend.availability().version
        for field, value in backend.bare_call(Case.parse(case).task(Recipe.parse(recipe), backend.device)).items():
            parts = {"": value}
            if isinstance(value, list | tuple):
                parts = {f"/{expert}": part for expert, part in enumerate(value)}
            for suffix, part in parts.items():
                if part is not None:
                    copy = part.to("cpu", copy=True, memory_format=torch.contiguous_format)
                    tensors[f"{number}/{field}{suffix}"] = copy
    about = {
        "captures": captures,
        "versions": versions,
        "environment": emulated or describe_environment(registry.library_variables()),
    }
    save_file(tensors, Path(__file__).with_name(file), {"about": json.dumps(about)})


if sys.argv[1:] == ["blackwell"]:  # This process becomes an emulating worker, since a session keeps no native output.
    planned = launch.plan_launch()
    os.environ.update(planned.environment)
    session = worker.start("cuda", planned, None)
    capture(EMULATED_CAPTURES, "emulated-outputs.safetensors", session.environment())
else:
    capture(CAPTURES, "native-outputs.safetensors")
