"""An FP8 GEMM with a scale for each 1x128 block of a and each 128x128 block of b. It has one fault."""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(a, a_scales, b, b_scales, out, m, n, k, blocks):
    rows = tl.program_id(0) * 128 + tl.arange(0, 128)
    columns = tl.program_id(1) * 128 + tl.arange(0, 128)
    total = tl.zeros((128, 128), tl.float32)
    for block in range(k // 128):
        depth = block * 128 + tl.arange(0, 128)
        left = tl.load(a + rows[:, None] * k + depth, (rows[:, None] < m) & (depth < k), other=0.0)
        right = tl.load(b + columns[:, None] * k + depth, (columns[:, None] < n) & (depth < k), other=0.0)
        a_scale = tl.load(a_scales + rows * blocks + block, rows < m, other=0.0)
        b_scale = tl.load(b_scales + tl.program_id(1) * blocks + block)
        total += tl.dot(left, tl.trans(right)) * a_scale[:, None] * b_scale
    tl.store(out + rows[:, None] * n + columns, total, (rows[:, None] < m) & (columns < n))


def matmul(a, a_scales, b, b_scales):
    (m, k), n = a.shape, len(b)
    operands = [each.contiguous() for each in (a, a_scales, b, b_scales)]
    out = torch.empty((m, n), dtype=torch.bfloat16, device=a.device)
    kernel[triton.cdiv(m, 128), triton.cdiv(n, 128)](*operands, out, m, n, k, a_scales.shape[1])
    return out
