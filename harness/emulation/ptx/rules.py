"""The Blackwell instructions that are rewritten, each with the Hopper instructions that give the same bits.

Syntax and meaning are those of the PTX ISA, in the sections on cvt, on the arithmetic instructions, on min and max,
on redux.sync, and on ld and st. An instruction that Hopper lacks and that has no row here is refused. So are the
`.relu` conversions: the ISA does not say what they make of -0, and NVIDIA has no software version to test them by.

A replacement stands in a scope of its own, and may use the registers of `SCRATCH`. It writes its destination last,
since that may be one of its sources.
"""

import re
import struct
from collections.abc import Callable
from dataclasses import dataclass

from .syntax import Instruction, Syntax

SCRATCH = """
    .reg .b16 %emu_h<4>;
    .reg .b32 %emu_bits, %emu_size, %emu_binade, %emu_magic, %emu_high, %emu_low, %emu_r<8>;
    .reg .b64 %emu_wide, %emu_address;
    .reg .pred %emu_p;
"""

TENSOR_MAP_MARK = 0x53423442
TENSOR_MAP_MARK_OFFSET = 124

_SIGN = 0x80000000
_MAGNITUDE = 0x7FFFFFFF
_INFINITY = 0x7F800000
_CANONICAL_NAN = 0x7FFFFFFF
_ROUNDINGS = {"rn", "rz", "rm", "rp"}


@dataclass(frozen=True)
class Rewrite:
    syntax: Syntax
    replace: Callable[[Instruction], str]


@dataclass(frozen=True)
class _Minifloat:
    bits: int
    mantissa_bits: int
    min_exponent: int
    largest: float
    lane_bits: int
    """What one of a packed pair takes up."""


_MINIFLOATS = {
    "e2m1x2": _Minifloat(bits=4, mantissa_bits=1, min_exponent=0, largest=6.0, lane_bits=4),
    "e2m3x2": _Minifloat(bits=6, mantissa_bits=3, min_exponent=0, largest=7.5, lane_bits=8),
    "e3m2x2": _Minifloat(bits=6, mantissa_bits=2, min_exponent=-2, largest=28.0, lane_bits=8),
}


def _float_bits(value: float) -> int:
    return struct.unpack("<I", struct.pack("<f", value))[0]


def _sources_as_floats(instruction: Instruction) -> str:
    """A conversion's two inputs as float32, in `high` and `low`. Widening is exact."""
    source = instruction.types[1]
    if source == "f32":
        _, high, low = instruction.operands
        return f"mov.f32 %emu_high, {high}; mov.f32 %emu_low, {low};"
    half = source.removesuffix("x2")
    return f"""
        mov.b32 {{%emu_h0, %emu_h1}}, {instruction.operands[1]};
        cvt.f32.{half} %emu_high, %emu_h1;
        cvt.f32.{half} %emu_low, %emu_h0;
    """


def _pack(destination: str, lane_bits: int) -> str:
    return f"""
        bfi.b32 %emu_low, %emu_high, %emu_low, {lane_bits}, {lane_bits};
        cvt.u{2 * lane_bits}.u32 {destination}, %emu_low;
    """


def _unpack(source: str, lane_bits: int) -> str:
    return f"""
        cvt.u32.u{2 * lane_bits} %emu_bits, {source};
        bfe.u32 %emu_high, %emu_bits, {lane_bits}, {lane_bits};
        bfe.u32 %emu_low, %emu_bits, 0, {lane_bits};
    """


def _to_minifloat(instruction: Instruction) -> str:
    """Ties go to even, zero keeps its sign, Inf saturates, and NaN gives the largest positive value.

    Adding a power of two whose last bit is worth one step of the format makes the adder round, and leaves the number
    of steps in the sum's low bits.
    """
    format = _MINIFLOATS[instruction.types[0]]
    smallest_normal = _float_bits(2.0**format.min_exponent)
    dropped_bits = 23 - format.mantissa_bits

    def encode(value: str) -> str:
        return f"""
            and.b32 %emu_size, {value}, {_MAGNITUDE};
            setp.gt.u32 %emu_p, %emu_size, {_INFINITY};
            selp.b32 {value}, 0, {value}, %emu_p;
            min.u32 %emu_size, %emu_size, {_float_bits(format.largest)};
            and.b32 %emu_binade, %emu_size, {_INFINITY};
            max.u32 %emu_binade, %emu_binade, {smallest_normal};
            add.u32 %emu_magic, %emu_binade, {dropped_bits << 23};
            add.rn.f32 %emu_bits, %emu_size, %emu_magic;
            sub.u32 %emu_bits, %emu_bits, %emu_magic;
            sub.u32 %emu_binade, %emu_binade, {smallest_normal};
            shr.u32 %emu_binade, %emu_binade, {dropped_bits};
            add.u32 %emu_bits, %emu_bits, %emu_binade;
            shr.u32 {value}, {value}, 31;
            bfi.b32 {value}, {value}, %emu_bits, {format.bits - 1}, 1;
        """

    packed = _pack(instruction.operands[0], format.lane_bits)
    return _sources_as_floats(instruction) + encode("%emu_high") + encode("%emu_low") + packed


def _from_minifloat(instruction: Instruction) -> str:
    """Exact. A code's bits, put at the low end of float32's exponent, are its value times a fixed power of two."""
    format = _MINIFLOATS[instruction.types[1]]
    destination, source = instruction.operands

    def decode(code: str) -> str:
        return f"""
            bfe.u32 %emu_size, {code}, 0, {format.bits - 1};
            shl.b32 %emu_size, %emu_size, {23 - format.mantissa_bits};
            mul.rn.f32 %emu_size, %emu_size, 0f{_float_bits(2.0 ** (126 + format.min_exponent)):08X};
            shr.u32 {code}, {code}, {format.bits - 1};
            bfi.b32 {code}, {code}, %emu_size, 31, 1;
        """

    packed = f"cvt.rn.f16x2.f32 {destination}, %emu_high, %emu_low;"
    return _unpack(source, format.lane_bits) + decode("%emu_high") + decode("%emu_low") + packed


def _bf16_to_fp8(instruction: Instruction) -> str:
    """Hopper has this conversion for float32."""
    convert = f"cvt.rn.satfinite.{instruction.types[0]}.f32 {instruction.operands[0]}, %emu_high, %emu_low;"
    return _sources_as_floats(instruction) + convert


def _to_e8m0(instruction: Instruction) -> str:
    """The sign is ignored and NaN gives 255. Beyond 2^127 lies 255 too, or 254 under `.satfinite`."""
    carry = 2**23 - 1 if "rp" in instruction.qualifiers else 0
    largest = 254 if "satfinite" in instruction.qualifiers else 255

    def encode(value: str) -> str:
        return f"""
            and.b32 %emu_size, {value}, {_MAGNITUDE};
            add.u32 {value}, %emu_size, {carry};
            shr.u32 {value}, {value}, 23;
            min.u32 {value}, {value}, {largest};
            setp.le.u32 %emu_p, %emu_size, {_float_bits(2.0**-127)};
            selp.b32 {value}, 0, {value}, %emu_p;
            setp.gt.u32 %emu_p, %emu_size, {_INFINITY};
            selp.b32 {value}, 255, {value}, %emu_p;
        """

    packed = _pack(instruction.operands[0], 8)
    return _sources_as_floats(instruction) + encode("%emu_high") + encode("%emu_low") + packed


def _from_e8m0(instruction: Instruction) -> str:
    """Exact. Byte 0 is 2^-127, which is subnormal in bf16, and 255 is NaN."""
    destination, source = instruction.operands

    def decode(byte: str) -> str:
        return f"""
            setp.eq.u32 %emu_p, {byte}, 255;
            shl.b32 {byte}, {byte}, 7;
            max.u32 {byte}, {byte}, {_float_bits(2.0**-127) >> 16};
            selp.b32 {byte}, {_CANONICAL_NAN >> 16}, {byte}, %emu_p;
        """

    packed = f"bfi.b32 {destination}, %emu_high, %emu_low, 16, 16;"
    return _unpack(source, 8) + decode("%emu_high") + decode("%emu_low") + packed


def _scalar_opcode(instruction: Instruction) -> str:
    """With its rounding spelt out, which keeps ptxas from fusing it with a neighbour."""
    rounding = next((word for word in instruction.qualifiers if word in _ROUNDINGS), "rn")
    others = (word for word in instruction.qualifiers if word not in _ROUNDINGS)
    return ".".join((instruction.name, rounding, *others, "f32"))


def _paired_arithmetic(instruction: Instruction) -> str:
    """Each half on its own."""
    destination, *sources = instruction.operands
    lows = [f"%emu_r{2 * index}" for index in range(len(sources))]
    highs = [f"%emu_r{2 * index + 1}" for index in range(len(sources))]
    code = ""
    for source, low, high in zip(sources, lows, highs, strict=True):
        code += f"mov.b64 %emu_wide, {source}; mov.b64 {{{low}, {high}}}, %emu_wide;"
    return f"""{code}
        {_scalar_opcode(instruction)} %emu_low, {", ".join(lows)};
        {_scalar_opcode(instruction)} %emu_high, {", ".join(highs)};
        mov.b64 {destination}, {{%emu_low, %emu_high}};
    """


def _mixed_arithmetic(instruction: Instruction) -> str:
    """Every source but the last has 16 bits, and is widened first."""
    destination, *narrow, last = instruction.operands
    widened = [f"%emu_r{index}" for index in range(len(narrow))]
    code = ""
    for source, register in zip(narrow, widened, strict=True):
        code += f"cvt.f32.{instruction.types[1]} {register}, {source};"
    return f"{code} {_scalar_opcode(instruction)} {destination}, {', '.join(widened)}, {last};"


def _extreme_of_three(instruction: Instruction) -> str:
    """That of the first two, then that with the third. `.abs` applies to all three."""
    destination, *sources = instruction.operands
    load = "abs.f32" if "abs" in instruction.qualifiers else "mov.f32"
    opcode = instruction.opcode.replace(".abs", "")
    code = "".join(f"{load} %emu_r{index}, {source};" for index, source in enumerate(sources))
    return f"{code} {opcode} %emu_r0, %emu_r0, %emu_r1; {opcode} {destination}, %emu_r0, %emu_r2;"


def _extreme_of_a_warp(instruction: Instruction) -> str:
    """Reduces unsigned keys that are ordered as the floats are, with -0 below +0.

    NaN gets the key that always wins under `.NaN`, and otherwise the one that always loses. No number has either.
    """
    destination, source, members = instruction.operands
    operation = "max" if "max" in instruction.qualifiers else "min"
    nan_is_highest = ("NaN" in instruction.qualifiers) == (operation == "max")
    nan_key = 0xFFFFFFFF if nan_is_highest else 0
    value = "%emu_size" if "abs" in instruction.qualifiers else "%emu_bits"
    return f"""
        mov.f32 %emu_bits, {source};
        and.b32 %emu_size, %emu_bits, {_MAGNITUDE};
        setp.lt.s32 %emu_p, {value}, 0;
        selp.b32 %emu_r0, 0xFFFFFFFF, {_SIGN}, %emu_p;
        xor.b32 %emu_r1, {value}, %emu_r0;
        setp.gt.u32 %emu_p, %emu_size, {_INFINITY};
        selp.b32 %emu_r1, {nan_key}, %emu_r1, %emu_p;
        redux.sync.{operation}.u32 %emu_r1, %emu_r1, {members};
        setp.lt.s32 %emu_p, %emu_r1, 0;
        selp.b32 %emu_r0, {_SIGN}, 0xFFFFFFFF, %emu_p;
        xor.b32 %emu_bits, %emu_r1, %emu_r0;
        setp.eq.u32 %emu_p, %emu_r1, {nan_key};
        selp.b32 {destination}, {_CANONICAL_NAN}, %emu_bits, %emu_p;
    """


def _wide_access(instruction: Instruction) -> str:
    """Two accesses of 128 bits. An address that is 16 but not 32 bytes aligned is made odd, so that it still faults."""
    loads = instruction.name == "ld"
    first, second, *cache_policy = instruction.operands
    vector, address = (first, second) if loads else (second, first)
    registers = [register.strip() for register in vector.strip("{}").split(",")]
    if loads:
        sink = "%emu_bits" if len(registers) == 8 else "%emu_wide"
        registers = [sink if register == "_" else register for register in registers]
    half = len(registers) // 2
    opcode = instruction.opcode.replace(f".v{len(registers)}", f".v{half}")
    opcode = re.sub(r"\.L2::evict_\w+", "", opcode)  # A hint that only 256-bit accesses take.
    base, _, offset = address.strip("[]").partition("+")
    code = f"""
        mov.u64 %emu_address, {base};
        add.s64 %emu_address, %emu_address, {offset or 0};
        bfe.u64 %emu_wide, %emu_address, 4, 1;
        or.b64 %emu_address, %emu_address, %emu_wide;
    """
    for part, place in ((registers[:half], "[%emu_address]"), (registers[half:], "[%emu_address+16]")):
        values = "{" + ", ".join(part) + "}"
        operands = (values, place) if loads else (place, values)
        code += f"{opcode} {', '.join((*operands, *cache_policy))};"
    return code


def _marked_tensor_copy(instruction: Instruction) -> str:
    """A marked tensor map counts bytes where the kernel counts 4-bit elements, so the first coordinate is halved."""
    operands = list(instruction.operands)
    index = next(index for index, operand in enumerate(operands) if "{" in operand)
    tensor_map, column, *rest = re.findall(r"[^\s\[\]{},]+", operands[index])
    operands[index] = f"[{tensor_map}, {{{', '.join(('%emu_r0', *rest))}}}]"
    return f"""
        ld.u32 %emu_bits, [{tensor_map}+{TENSOR_MAP_MARK_OFFSET}];
        setp.eq.u32 %emu_p, %emu_bits, {TENSOR_MAP_MARK};
        mov.b32 %emu_r0, {column};
        @%emu_p shr.s32 %emu_r0, %emu_r0, 1;
        {instruction.opcode} {", ".join(operands)};
    """


RULES = (
    Rewrite(Syntax("cvt.rn.satfinite(.e2m1x2|.e2m3x2|.e3m2x2).f32", (3,)), _to_minifloat),
    Rewrite(Syntax("cvt.rn.satfinite(.e2m1x2|.e2m3x2|.e3m2x2)(.f16x2|.bf16x2)", (2,)), _to_minifloat),
    Rewrite(Syntax("cvt.rn.f16x2(.e2m1x2|.e2m3x2|.e3m2x2)", (2,)), _from_minifloat),
    Rewrite(Syntax("cvt.rn.satfinite(.e4m3x2|.e5m2x2).bf16x2", (2,)), _bf16_to_fp8),
    Rewrite(Syntax("cvt(.rz|.rp){.satfinite}.ue8m0x2.f32", (3,)), _to_e8m0),
    Rewrite(Syntax("cvt(.rz|.rp){.satfinite}.ue8m0x2.bf16x2", (2,)), _to_e8m0),
    Rewrite(Syntax("cvt.rn.bf16x2.ue8m0x2", (2,)), _from_e8m0),
    Rewrite(Syntax("(add|sub|mul){.rn|.rz|.rm|.rp}{.ftz}.f32x2", (3,)), _paired_arithmetic),
    Rewrite(Syntax("fma(.rn|.rz|.rm|.rp){.ftz}.f32x2", (4,)), _paired_arithmetic),
    Rewrite(Syntax("(add|sub){.rn|.rz|.rm|.rp}{.sat}.f32(.f16|.bf16)", (3,)), _mixed_arithmetic),
    Rewrite(Syntax("fma(.rn|.rz|.rm|.rp){.sat}.f32(.f16|.bf16)", (4,)), _mixed_arithmetic),
    Rewrite(Syntax("(min|max){.ftz}{.NaN}{.abs}.f32", (4,)), _extreme_of_three),
    Rewrite(Syntax("redux.sync(.min|.max){.abs}{.NaN}.f32", (3,)), _extreme_of_a_warp),
    Rewrite(Syntax("(ld|st).v8(.b32|.u32|.s32|.f32)", (2, 3), open=True), _wide_access),
    Rewrite(Syntax("(ld|st).v4(.b64|.u64|.s64|.f64)", (2, 3), open=True), _wide_access),
)

MARKED_TENSOR_COPY = Rewrite(Syntax("cp.async.bulk.tensor", (2, 3, 4, 5), open=True), _marked_tensor_copy)
"""For kernels whose host code has its 4-bit tensor maps replaced by marked ones, since Hopper has none."""

REFUSALS = {
    r"\bcvt(?:\.\w+)*\.rs\b[\w.]*": "the ISA does not fix how its random bits are used",
    r"\btcgen05\.\w+": "Hopper has no tensor memory",
    r"\bclusterlaunchcontrol\.\w+": "Hopper cannot cancel a launch",
}
"""Instructions that cannot be rewritten, with the reason. ptxas finds any others that Hopper lacks."""
