"""Small programs that use each rewritten instruction, for the tests of emulation."""

import re
import subprocess
from pathlib import Path

import pytest

from samebits.backends.errors import UsageError
from samebits.harness.emulation.ptx.rules import RULES
from samebits.harness.emulation.ptx.syntax import Instruction
from samebits.harness.emulation.toolkit import find_toolkit

FORMS = [opcode for rule in RULES for opcode in rule.syntax.opcodes]
COMPUTING = [opcode for opcode in FORMS if not opcode.startswith(("ld.", "st."))]
NEEDS_PTX_9_1 = re.compile(r"cvt.*\.(e\dm\dx2\.bf16x2|e[23]m\dx2\.f16x2)$")
"""Newer than CUDA 13.0's ptxas, which cannot check them."""

INTERPRETATIONS = {"e2m1x2": "__NV_E2M1", "e2m3x2": "__NV_E2M3", "e3m2x2": "__NV_E3M2"}
INTERPRETATIONS |= {"e4m3x2": "__NV_E4M3", "e5m2x2": "__NV_E5M2"}
KINDS = {"e2m1x2": "fp4x2", "e2m3x2": "fp6x2", "e3m2x2": "fp6x2", "e4m3x2": "fp8x2", "e5m2x2": "fp8x2"}
BITS = {"e2m1x2": 8, "f16": 16, "bf16": 16, "f32": 32, "f16x2": 32, "bf16x2": 32, "f32x2": 64}

# `a` takes every 32-bit pattern. The other operands are hashed from it, and one time in eight they are special values.
PRELUDE = r"""
#include <cuda_fp4.h>
#include <cuda_fp6.h>
#include <cuda_fp8.h>
typedef unsigned long long u64;

__device__ inline unsigned hashed(unsigned x, unsigned salt) {
  x = (x ^ salt * 0x632BE5ABu) * 0x2C1B3C6Du;
  x = (x ^ x >> 15) * 0x297A2D39u;
  x ^= x >> 16;
  if (x % 8) return x * 0x9E3779B9u + (x >> 7);
  const unsigned special = x >> 3 & 3;
  return (x & 0x80000000u) | (special == 0 ? 0 : special == 1 ? 1 : special == 2 ? 0x7F800000u : 0x7FC00000u);
}
__device__ inline float F(unsigned x) { return __uint_as_float(x); }
__device__ inline u64 joined(unsigned low, unsigned high) { return low | u64(high) << 32; }
__device__ inline __half2_raw f16x2(unsigned x) { __half2_raw h; h.x = x; h.y = x >> 16; return h; }
__device__ inline __nv_bfloat162_raw bf16x2(unsigned x) { __nv_bfloat162_raw h; h.x = x; h.y = x >> 16; return h; }
template <class Pair> __device__ inline unsigned both(Pair h) { return h.x | unsigned(h.y) << 16; }
__device__ inline unsigned from_bf16(unsigned x) { return x << 16; }
__device__ inline unsigned from_f16(unsigned x) { return __float_as_uint(__half2float(__ushort_as_half(x))); }
__device__ inline bool is_nan(unsigned x) { return (x & 0x7FFFFFFF) > 0x7F800000; }

// The ISA's min and max, in words: NaN is skipped or wins, and -0 is below +0.
__device__ inline unsigned extreme(unsigned x, unsigned y, bool largest, bool nan_wins) {
  if (is_nan(x) || is_nan(y)) return nan_wins || (is_nan(x) && is_nan(y)) ? 0x7FFFFFFF : is_nan(x) ? y : x;
  const bool below = F(x) < F(y) || (F(x) == F(y) && x > y);
  return below == largest ? y : x;
}
__device__ inline unsigned operand(unsigned x, bool magnitude, bool flushed) {
  if (flushed && !(x & 0x7F800000)) x &= 0x80000000;
  return magnitude ? x & 0x7FFFFFFF : x;
}
"""

KERNEL = """
extern "C" __global__ void {name}(u64* counts) {{
  u64 tried = 0, differing = 0;
  for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < 1ull << 32; i += gridDim.x * blockDim.x) {{
    const unsigned a = i, b = hashed(a, 1), c = hashed(a, 2);
    u64 rewritten, expected;
    {body}
    ++tried;
  }}
  atomicAdd(counts, tried);
  atomicAdd(counts + 1, differing);
}}
"""


def toolkit():
    try:
        return find_toolkit()
    except UsageError as missing:
        pytest.skip(str(missing))


def kernel_name(opcode):
    return opcode.replace(".", "_")


def compare(opcode, sources, expected, extra=""):
    """C++ that runs the instruction on (type, value) pairs and counts a difference from `expected`."""
    destination = Instruction(opcode, ()).types[0]
    text = f".reg .b{BITS.get(destination, 16)} d;"
    for index, (kind, _) in enumerate(sources):
        bits = BITS.get(kind, 16)
        text += f" .reg .b{bits} s{index}; cvt.u{bits}.u64 s{index}, %{index + 1};"
    names = ", ".join(f"s{index}" for index in range(len(sources)))
    text += f" // HIDDEN {opcode} d, {names}{extra};\\n cvt.u64.u{BITS.get(destination, 16)} %0, d;"
    values = ", ".join(f'"l"(u64({value}))' for _, value in sources)
    return f'asm volatile("{{ {text} }}" : "=l"(rewritten) : {values}); {expected}; differing += rewritten != expected;'


def conversion(instruction):
    """Against the software versions in NVIDIA's headers, which are what a build for Hopper uses."""
    to, source = instruction.types
    if source == "ue8m0x2":
        return compare(instruction.opcode, [(source, "a")], "expected = both(__nv_cvt_e8m0x2_to_bf162raw(a))")
    if to == "f16x2":
        value = "a & 0xFF" if source == "e2m1x2" else "a & 0x3F3F"
        call = f"__nv_cvt_{KINDS[source]}_to_halfraw2({value}, {INTERPRETATIONS[source]})"
        return compare(instruction.opcode, [(source, value)], f"expected = both({call})")

    if to == "ue8m0x2":
        saturation = "__NV_SATFINITE" if "satfinite" in instruction.qualifiers else "__NV_NOSAT"
        rounding = "cudaRoundPosInf" if "rp" in instruction.qualifiers else "cudaRoundZero"
        kind, options = "e8m0x2", f"{saturation}, {rounding}"
    elif KINDS[to] == "fp8x2":
        kind, options = "fp8x2", f"__NV_SATFINITE, {INTERPRETATIONS[to]}"
    else:
        kind, options = KINDS[to], f"{INTERPRETATIONS[to]}, cudaRoundNearest"
    if source != "f32":
        raw = {"f16x2": "halfraw2", "bf16x2": "bfloat162raw" if to == "ue8m0x2" else "bfloat16raw2"}[source]
        call = f"__nv_cvt_{raw}_to_{kind}({source}(a), {options})"
        return compare(instruction.opcode, [(source, "a")], f"expected = {call}")
    return "".join(
        compare(
            instruction.opcode,
            [("f32", high), ("f32", low)],
            f"expected = __nv_cvt_float2_to_{kind}(make_float2(F({low}), F({high})), {options})",
        )
        for high, low in ("ab", "ba")
    )


def arithmetic(instruction):
    """Against CUDA's intrinsics, with flushing and saturation spelt out."""
    words, count = instruction.qualifiers, 3 if instruction.name == "fma" else 2
    rounding = next((word for word in words if word.startswith("r")), "rn")
    suffix = {"rm": "rd", "rp": "ru"}.get(rounding, rounding)
    intrinsic = f"__fmaf_{suffix}" if count == 3 else f"__f{instruction.name}_{suffix}"

    def scalar(values):
        call = f"{intrinsic}({', '.join(f'F({value})' for value in values)})"
        return f"__float_as_uint(__saturatef({call}))" if "sat" in words else f"__float_as_uint({call})"

    def flushing(values):
        inputs = ", ".join(f'"r"({value})' for value in values)
        text = f"{instruction.name}.{rounding}.ftz.f32 %0, {', '.join(f'%{n + 1}' for n in range(count))};"
        return f'[&] {{ unsigned d; asm("{text}" : "=r"(d) : {inputs}); return d; }}()'

    if instruction.types == ("f32x2",):
        lows, highs, half = "abc"[:count], "cab"[:count], flushing if "ftz" in words else scalar
        sources = [("f32x2", f"joined({low}, {high})") for low, high in zip(lows, highs, strict=True)]
        return compare(instruction.opcode, sources, f"expected = joined({half(lows)}, {half(highs)})")
    kind = instruction.types[1]
    narrow = ["a & 0xFFFF", "a >> 16"][: count - 1]
    sources = [*((kind, value) for value in narrow), ("f32", "b")]
    widened = [*(f"from_{kind}({value})" for value in narrow), "b"]
    return compare(instruction.opcode, sources, f"expected = {scalar(widened)}")


def extreme(instruction):
    words = (instruction.name, *instruction.qualifiers)
    how = f"{int('max' in words)}, {int('NaN' in words)}"

    def read(value):
        return f"operand({value}, {int('abs' in words)}, {int('ftz' in words)})"

    if instruction.name != "redux":
        expected = f"expected = extreme(extreme({read('a')}, {read('b')}, {how}), {read('c')}, {how})"
        return compare(instruction.opcode, [("f32", value) for value in "abc"], expected)
    value = "(a & 32 ? a : a & 64 ? b : b & 0x80000000)"  # Warps of neighbours, of anything, and of zeros.
    expected = f"""expected = {read(value)};
        for (int step = 1; step < 32; step *= 2)
          expected = extreme(expected, __shfl_xor_sync(~0u, unsigned(expected), step), {how})"""
    return compare(instruction.opcode, [("f32", value)], expected, extra=", 0xFFFFFFFF")


def self_test(opcodes):
    """One kernel for each opcode, compiled for Hopper so that the headers use no Blackwell instruction."""
    kernels = []
    for opcode in opcodes:
        instruction = Instruction(opcode, ())
        body = {"cvt": conversion, "min": extreme, "max": extreme, "redux": extreme}.get(instruction.name, arithmetic)
        kernels.append(KERNEL.format(name=kernel_name(opcode), body=body(instruction)))
    return to_ptx(PRELUDE + "".join(kernels), "sm_90a").replace("// HIDDEN", "")  # nvcc would reject them.


def to_ptx(source, architecture="sm_100a"):
    Path("program.cu").write_text(source)
    subprocess.run([toolkit().program("nvcc"), "-std=c++17", f"-arch={architecture}", "-ptx", "program.cu"], check=True)
    return Path("program.ptx").read_text()
