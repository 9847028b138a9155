"""FP8 in 1x128 blocks, in Triton. Without a GPU, set TRITON_INTERPRET=1."""

import torch
import triton
import triton.language as tl


@triton.jit
def scale_blocks(x, scaled, scales, EPSILON: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * 128 + tl.arange(0, 128)
    values = tl.load(x + offsets)
    scale = tl.maximum(tl.max(tl.abs(values)), EPSILON) / 448.0
    tl.store(scales + tl.program_id(0), scale)
    tl.store(scaled + offsets, values / scale)


def quantize(x, epsilon=1e-10):
    if x.numel() == 0 or x.shape[-1] % 128:
        raise NotImplementedError("takes whole blocks")
    x = x.float().contiguous()
    scaled, scales = torch.empty_like(x), x.new_empty(x.numel() // 128)
    scale_blocks[(len(scales),)](x, scaled, scales, epsilon)
    return {"codes": scaled.clamp(-448, 448).to(torch.float8_e4m3fn), "scales": scales}


def no_epsilon(x):
    return quantize(x, epsilon=0.0)
