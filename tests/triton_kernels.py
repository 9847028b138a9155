"""Triton kernels that are sound on a GPU, and that the interpreter gets wrong without our repairs."""

import torch
import triton
import triton.language as tl
from triton.language import maximum
from triton.language.extra import libdevice

OPERATIONS = (
    *("to-e4m3", "to-e5m2", "to-bf16", "toward-zero", "to-int8", "to-uint8", "to-int32", "int-to-bf16"),
    *("bf16-product", "bf16-constant", "bf16-comparison", "bf16-sum", "bf16-dot", "float-argument", "bool-argument"),
    *("not", "and", "or", "builtin-max", "imported-builtin", "method", "loop-counter", "assume", "maximum", "clamp"),
    *("exp2", "log2", "fma", "round", "rint", "div_rn", "cuda-libdevice", "float_as_int", "launch-order"),
    *("tf32-dot", "umulhi", "bool-sum", "minus-inf-to-uint8"),
)


@triton.jit
def operation(X, Y, factor, flag, NAME: tl.constexpr):
    places = tl.arange(0, 1024)
    x = tl.load(X + places)
    other = tl.load(X + 1023 - places)
    narrow = x.to(tl.bfloat16)
    small = tl.where(tl.abs(x) < 8, tl.floor(x), 1.0).to(tl.bfloat16)
    if NAME == "to-e4m3":
        y = x.to(tl.float8e4nv)
    elif NAME == "to-e5m2":
        y = x.to(tl.float8e5)
    elif NAME == "to-bf16":
        y = narrow
    elif NAME == "toward-zero":
        y = x.to(tl.bfloat16, fp_downcast_rounding="rtz")
    elif NAME == "to-int8":
        y = x.to(tl.int8).to(tl.int32) & 255
    elif NAME == "to-uint8":
        y = tl.minimum(tl.abs(x), 255.0).to(tl.uint8)
    elif NAME == "to-int32":
        y = x.to(tl.int32)
    elif NAME == "int-to-bf16":
        y = places.to(tl.bfloat16)
    elif NAME == "bf16-product":
        y = narrow * other.to(tl.bfloat16)
    elif NAME == "bf16-constant":
        y = narrow * 3.0
    elif NAME == "bf16-comparison":
        y = (narrow < -narrow).to(tl.float32)
    elif NAME == "bf16-sum":
        y = tl.sum(tl.reshape(small, (1024, 1)) + tl.zeros((1024, 4), tl.bfloat16), 1)
    elif NAME == "bf16-dot":
        y = tl.reshape(tl.dot(tl.reshape(small, (32, 32)), tl.reshape(small, (32, 32))), (1024,))
    elif NAME == "float-argument":
        y = narrow * factor
    elif NAME == "bool-argument":
        y = tl.where(flag, x, other)
    elif NAME == "not":
        y = tl.where(not x > 1, x, other)
    elif NAME == "and":
        y = tl.where(x > 1 and other > 1, x, 0.0)
    elif NAME == "or":
        y = tl.where(x > 1 or other > 1, x, 0.0)
    elif NAME == "builtin-max":
        y = max(x, 0.5)
    elif NAME == "imported-builtin":
        y = maximum(x, 0.5)
    elif NAME == "method":
        y = x.floor()
    elif NAME == "loop-counter":
        y = x
        for step in range(3):
            y += step.to(tl.float32)
    elif NAME == "assume":
        tl.assume(tl.program_id(0) >= 0)
        y = x
    elif NAME == "maximum":
        y = tl.maximum(x, 0.5)
    elif NAME == "clamp":
        y = tl.abs(tl.clamp(x, -6.0, 6.0))
    elif NAME == "exp2":
        y = tl.exp2((places % 256 - 128).to(tl.float32))
    elif NAME == "log2":
        y = tl.log2(((places % 254 + 1) << 23).to(tl.float32, bitcast=True))
    elif NAME == "fma":
        y = tl.fma(x, other, x)
    elif NAME == "round":
        y = libdevice.round(x)
    elif NAME == "rint":
        y = libdevice.rint(x)
    elif NAME == "div_rn":
        y = libdevice.div_rn(x, other)
    elif NAME == "cuda-libdevice":
        y = tl.extra.cuda.libdevice.trunc(x)
    elif NAME == "float_as_int":
        y = libdevice.float_as_int(x) >> 23
    elif NAME == "launch-order":
        tl.extra.cuda.gdc_wait()
        y = x
    elif NAME == "tf32-dot":
        identity = (places // 32 == places % 32).to(tl.float32)
        finite = tl.where((tl.abs(x) > 1e-30) & (tl.abs(x) < 1e30), x, 1.0)
        y = tl.reshape(tl.dot(tl.reshape(finite, (32, 32)), tl.reshape(identity, (32, 32))), (1024,))
    elif NAME == "umulhi":
        y = tl.umulhi(x.to(tl.int32, bitcast=True), places * 7919 - 4_000_000) >> 8
    elif NAME == "bool-sum":
        y = (x > 1) + (other > 1)
    elif NAME == "minus-inf-to-uint8":
        y = tl.log2(tl.where(x > 1, 4.0, 0.0)).to(tl.uint8)
    tl.store(Y + places, y.to(tl.float32))


def hard_values():
    special = [0.0, float("nan"), float("inf"), 1e-40, 0.5, 1.5, 2.5, 127.9, 300.0, 464.0, 4e4, 7e4, 3e9, 2.0**-10]
    spread = (torch.arange(1024 - 2 * len(special)) * 7919 % 2003 - 1001) / 97 * 2.0 ** (torch.arange(996) % 13 - 8)
    return torch.cat((torch.tensor(special), spread, -torch.tensor(special).roll(5)))


def run_operation(name, device):
    x = hard_values().to(device)
    y = torch.empty_like(x)
    operation[(1,)](x, y, 1.1, False, name)
    return y.cpu()


@triton.autotune([triton.Config({"BLOCKS": 256}), triton.Config({"BLOCKS": 128})], key=[])
@triton.jit
def to_fp8(X, Q, S, count, LARGEST: tl.constexpr, ASSEMBLY: tl.constexpr, BLOCKS: tl.constexpr):
    block = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    places = block * 128 + tl.arange(0, 128)[None, :]
    x = tl.load(X + places, mask=block < count, other=0.0)
    scale = tl.max(tl.where(not x < 0, x, -x).to(tl.float32), 1, keep_dims=True) / LARGEST
    if ASSEMBLY:
        scale = tl.inline_asm_elementwise("mov.f32 $0, $1;", "=f,f", [scale], tl.float32, True, 1)
    # In a block of zeros this is NaN, which the clamp turns into a bound.
    scaled = tl.clamp(libdevice.div_rn(x.to(tl.float32), scale), -LARGEST, LARGEST)
    tl.store(S + block, scale, mask=block < count)
    tl.store(Q + places, scaled.to(Q.dtype.element_ty), mask=block < count)


def quantize(x, dtype=torch.float8_e4m3fn, assembly=False):
    assert x.shape[-1] % 128 == 0 and x.is_contiguous()
    count = x.numel() // 128
    codes = torch.empty_like(x, dtype=dtype)
    scales = torch.empty(count, device=x.device)
    to_fp8[lambda meta: (triton.cdiv(count, meta["BLOCKS"]),)](
        x, codes, scales, count, torch.finfo(dtype).max, assembly
    )
    return codes, scales


def fnuz(x):
    return quantize(x, torch.float8_e4m3fnuz)


def with_assembly(x):
    return quantize(x, assembly=True)


def with_assembly_in_prefill(x):
    return quantize(x, assembly=x.shape[-1] > 1024)


def with_assembly_if_empty(x):
    return quantize(x) if x.numel() else with_assembly(x.new_ones(1, 128))


def selects_its_device(x):
    with torch.cuda.device(x.device.index):
        return quantize(x)


def insists_on_a_gpu(x):
    assert x.is_cuda
    return quantize(x)


def falls_back_after_assembly(x):
    try:
        return with_assembly(x)
    except Exception:
        return quantize(x)


def overruns_its_scales(x):
    codes = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales = torch.empty(x.numel() // 128)
    to_fp8[(1,)](x, codes, scales, len(scales) + 1, 448.0, False)
    return codes, scales


@triton.jit
def larger(one, other):
    return tl.maximum(one, other)


@triton.jit
def block_amax(X, A, SCAN: tl.constexpr):
    sizes = tl.abs(tl.load(X + tl.program_id(0) * 128 + tl.arange(0, 128)))
    amax = tl.max(tl.associative_scan(sizes, 0, larger)) if SCAN else tl.reduce(sizes, 0, larger)
    tl.store(A + tl.program_id(0), amax)


def with_its_own_reduction(x, scan=False):
    """`tl.maximum` widens bf16 to float32, so this compiles for every input but bf16."""
    amax = torch.empty(x.numel() // 128, 1, device=x.device)
    block_amax[(len(amax),)](x, amax, scan)
    scales = amax / 448
    return (x.view(-1, 128) / scales).to(torch.float8_e4m3fn).view(x.shape), scales.flatten()


def with_its_own_scan(x):
    return with_its_own_reduction(x, scan=True)
