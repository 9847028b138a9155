"""FP8 in 1x128 blocks, in Triton. Without a GPU, set TRITON_INTERPRET=1."""

import torch
import triton
import triton.language as tl


@triton.jit
def scale_blocks(x, scaled, scales, count, EPSILON: tl.constexpr, BLOCKS: tl.constexpr):
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    offsets = block * 128 + tl.arange(0, 128)[None, :]
    values = tl.load(x + offsets, mask=block < count, other=0.0)
    scale = tl.maximum(tl.max(tl.abs(values), axis=1, keep_dims=True), EPSILON) / 448.0
    tl.store(scales + block, scale, mask=block < count)
    tl.store(scaled + offsets, values / scale, mask=block < count)


def quantize(x, epsilon=1e-10):
    if x.numel() == 0 or x.shape[-1] % 128:
        raise NotImplementedError("takes whole blocks")
    x = x.float().contiguous()
    scaled, scales = torch.empty_like(x), x.new_empty(x.numel() // 128)
    scale_blocks[(triton.cdiv(len(scales), 128),)](x, scaled, scales, len(scales), epsilon, BLOCKS=128)
    return {"codes": scaled.clamp(-448, 448).to(torch.float8_e4m3fn), "scales": scales}


def no_epsilon(x):
    return quantize(x, epsilon=0.0)
