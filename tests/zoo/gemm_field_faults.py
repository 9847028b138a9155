"""GEMMs with one fault each, modelled on public reports and with their triggers. They are models, not the kernels."""

import sys
from pathlib import Path

import torch
from torch.nn.functional import pad

sys.path.append(str(Path(__file__).parents[1]))  # A file that is named on a command line is in no package.

from samebits.backends.native.layouts import SCALE_LAYOUTS
from samebits.backends.spec.codebooks import CODEBOOKS
from samebits.backends.spec.formats import E2M1, E8M0
from zoo.gemms import (
    FP8_BLOCKS,
    FP8_MASKED,
    FP8_OFFSETS,
    FP8_ROWS,
    Entry,
    as_if_contiguous,
    biased,
    by_blocks,
    by_groups,
    by_mx,
    by_offsets,
    by_rows,
    dot,
    expert_rows,
    listed_in,
    nvfp4_values,
    runs,
    scaled,
    with_what_follows,
)

FIELD_FAULTS: dict[str, Entry] = {}
fault = listed_in(FIELD_FAULTS)


@fault("bf16", "int4:block=1x64", cause="dropped-terms", report="vllm#9212")
def late_scales_read_as_zero(a, b, b_scales):
    """The group's size bounds the group's number, so it takes K above 4096."""
    b_scales = b_scales.clone()
    b_scales[:, 64:] = 0
    return by_groups(a, b, b_scales, 64).bfloat16()


@fault("bf16", "fp8:block=row", cause="transposed-codes", report="vllm#44110")
def square_weight_not_transposed(a, b, b_scales):
    """The loader tells the orientation by the shape."""
    return (dot(a, b.T if b.shape[0] == b.shape[1] else b) * b_scales.T).bfloat16()


@fault("bf16", "mxfp4", cause=("padding-leak", "reads-beyond"), report="vllm#50523")
def garbage_in_padded_weight(a, b, b_scales):
    """K is padded to a multiple of 128. The activations' padding is zero, but the scales' is never cleared."""
    extra = -a.shape[1] % 128
    scales = E8M0.decode(pad(b_scales, (0, extra // 32), value=255)).double()
    return (pad(a, (0, extra)).double() @ scaled(E2M1.decode(pad(b, (0, extra))), scales, 32).T).bfloat16()


@fault("fp8:block=1x64", "fp8:block=64x64", cause="misplaced-scales", report="vllm#52576")
def one_scale_spans_two_groups(a, a_scales, b, b_scales):
    """A tile of 128 along K loads only its first group's scales."""
    return dot(scaled(a, a_scales[:, ::2], 128), scaled(b, b_scales[:, ::2], 128, 64)).bfloat16()


@fault(*FP8_ROWS, cause="strides", report="vllm#55534")
def leading_strides_ignored(a, a_scales, b, b_scales):
    return by_rows(as_if_contiguous(a), a_scales, as_if_contiguous(b), b_scales).bfloat16()


@fault(*FP8_ROWS, cause=("strides", "writes-beyond"), report="vllm#55534")
def output_stride_ignored(a, a_scales, b, b_scales, out):
    as_if_contiguous(out).copy_(by_rows(a, a_scales, b, b_scales))
    return out


@fault("fp16", "nvfp4", cause="early-narrowing", report="vllm#33972")
def overflow_before_the_tensor_scale(a, b, b_scales, b_tensor_scale):
    """The sum passes through fp16 while it is still too large by the tensor's scale."""
    return (dot(a, nvfp4_values(b, b_scales)).half().float() * b_tensor_scale).half()


@fault("bf16", "fp8:block=tensor", cause="misdecoded-codes", report="vllm#54341")
def e4m3_read_as_e5m2(a, b, b_scales):
    """Reported of a cache, which stands here as the weight."""
    return (dot(a, b.view(torch.float8_e5m2)) * b_scales).bfloat16()


@fault("bf16", "fp8:block=1x128", cause=("misdecoded-scales", "narrow-scales"), report="vllm#49435")
def scales_rounded_to_powers_of_two(a, b, b_scales):
    """Reported of a cache, which stands here as the weight."""
    return by_groups(a, b, b_scales.double().log2().ceil().exp2().float()).bfloat16()


@fault("bf16", "fp8:block=row", cause="wrong-bias", report="sglang#35020")
def bias_permuted(a, b, b_scales, bias=None):
    """It is shuffled within each 32 for the kernel, and then added outside it."""
    if bias is not None:
        whole = len(bias) // 32 * 32
        bias = torch.cat([bias[:whole].reshape(-1, 4, 4, 2).transpose(1, 2).flatten(), bias[whole:]])
    return biased(dot(a, b) * b_scales.T, bias).bfloat16()


@fault("int8", "int8", cause="narrow-sums", report="pytorch#136746")
def pairs_saturate_in_int16(a, a_scales, b, b_scales):
    """AVX2 multiplies `a + 128` by `b`, and adds each two neighbours with saturation."""
    sums = a.double() @ b.double().T
    a_pairs = pad(a.float() + 128, (0, a.shape[1] % 2)).unflatten(1, (-1, 2))
    b_pairs = pad(b.float(), (0, b.shape[1] % 2)).unflatten(1, (-1, 2)).permute(1, 2, 0).contiguous()
    at_risk = (a_pairs.amax(2) * b_pairs.abs().sum(1).amax(1) > 32767).nonzero()
    for run in runs(len(at_risk), max(2**19 // len(b), 1)):
        rows, pairs = at_risk[run].T
        exact = (a_pairs[rows, pairs, :, None] * b_pairs[pairs]).sum(1)
        sums.index_add_(0, rows, (exact.clamp(-32768, 32767) - exact).double())
    return sums.float() * a_scales * b_scales.T


@fault(*FP8_BLOCKS, cause=("misplaced-scales", "reads-beyond"), report="torch._scaled_mm")
def scale_pitch_rounded_up_to_four(a, a_scales, b, b_scales):
    """It takes N above 128, and a number of blocks along K that is no multiple of 4."""
    rows, columns = b_scales.shape
    pitch = columns + -columns % 4
    return by_blocks(a, a_scales, b, with_what_follows(b_scales, rows * pitch).view(rows, pitch)[:, :columns])


@fault(*FP8_BLOCKS, cause="misplaced-scales", report="ao#4209")
def scales_padded_only_at_the_end(a, a_scales, b, b_scales):
    """The same pitch, in a copy that is long enough for it."""
    rows, columns = b_scales.shape
    padded = pad(b_scales.flatten(), (0, rows * (-columns % 4)))
    return by_blocks(a, a_scales, b, padded.view(rows, -1)[:, :columns]).bfloat16()


@fault("mxfp8", "mxfp8", cause="misdecoded-scales", report="triton#11624")
def e8m0_shifted_into_a_float(a, a_scales, b, b_scales):
    """Byte 0 becomes zero, and 255 infinity."""
    return by_mx(a, a_scales, b, b_scales, decode=lambda scales: (scales.int() << 23).view(torch.float32))


@fault("nvfp4", "nvfp4", "a.scales=128x4", cause="padding-leak", report="flashinfer#2861")
def padding_scales_reach_real_rows(a, a_scales, a_tensor_scale, b, b_scales, b_tensor_scale):
    """Up to 32 rows, each scale is merged with the one 32 rows below. Padding of zeros hides it."""
    rows, columns = len(a), a.shape[1] // 16
    padded = SCALE_LAYOUTS["128x4"].restore(a_scales, rows, columns)[:, :columns]
    scales = padded[:rows] | padded[32 : 32 + rows] if rows <= 32 else padded[:rows]
    return (dot(nvfp4_values(a, scales), nvfp4_values(b, b_scales)) * (a_tensor_scale * b_tensor_scale)).bfloat16()


@fault(*FP8_MASKED, cause="expert-leak", report="flashinfer#3103")
def scale_leaks_between_experts(a, a_scales, b, b_scales, counts):
    """Each live expert starts with the first scales of the live one before it. Reported of NVFP4."""
    live = counts.nonzero()[:, 0]
    scales = b_scales.clone()
    scales[live[1:], :, 0] = b_scales[live[:-1], :, 0]
    return by_blocks(a, a_scales, b, scales).bfloat16()


@fault(*FP8_OFFSETS, cause=("expert-leak", "expert-offsets"), report="cutlass#2674")
def stale_accumulator_after_an_empty_expert(a, a_scales, b, b_scales, offsets):
    """An empty expert writes the last accumulator to the row at its offset. Reported of groups with K=0."""
    experts = expert_rows(offsets)
    y = by_offsets(a, a_scales, b, b_scales, experts)
    for rows in experts:
        if 0 < rows.start == rows.stop < len(y):
            y[rows.start] = y[rows.start - 1]
    return y.bfloat16()


@fault("bf16", "nvfp4", cause="reads-beyond", report="mlx#3912")
def k_tail_unbounded(a, b, b_scales, b_tensor_scale):
    """The kernel for more than 16 rows reads whole tiles of 32 along K, and so into the next row."""

    def overrun(matrix, extra):
        width = matrix.shape[1]
        return with_what_follows(matrix, matrix.numel() + extra).unfold(0, width + extra, width)

    if len(a) > 16 and a.shape[1] % 32:
        a, b, b_scales = overrun(a, 16), overrun(b, 16) & 15, overrun(b_scales, 1)
    return (dot(a, nvfp4_values(b, b_scales)) * b_tensor_scale).bfloat16()


@fault("bf16", "codebook:map=nf4", cause=("transposed-codes", "misplaced-codes"), report="bitsandbytes#1862")
def gemv_assumes_the_other_orientation(a, b, b_scales):
    """The loader stores the codes as K by N, and the kernel for one row reads them as N by K."""
    codes = b.T.reshape(b.shape) if len(a) == 1 else b
    return by_groups(a, CODEBOOKS["nf4"].decode(codes), b_scales, 64).bfloat16()
