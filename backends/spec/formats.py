"""Element and scale formats as data: what each code means. Rounding lives with the reference and the judge."""

import math
from dataclasses import dataclass
from functools import cache, cached_property

import torch

INPUT_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
DTYPE_NAMES = {dtype: name for name, dtype in INPUT_DTYPES.items()} | {torch.float8_e4m3fn: "e4m3"}
FLOAT32_MAX = torch.finfo(torch.float32).max
FLOAT32_TINY = torch.finfo(torch.float32).tiny


@dataclass(frozen=True, eq=False)
class Format:
    """A table of values, indexed by code."""

    name: str
    values: tuple[float, ...]
    code_dtype = torch.uint8

    @property
    def bits(self) -> int:
        return (len(self.values) - 1).bit_length()

    @cached_property
    def levels(self) -> tuple[float, ...]:
        """The distinct finite values, in increasing order."""
        return tuple(sorted({value + 0.0 for value in self.values if math.isfinite(value)}))

    @property
    def largest(self) -> float:
        return self.levels[-1]

    @property
    def max_exponent(self) -> int:
        return math.frexp(self.largest)[1] - 1

    @cached_property
    def zero_code(self) -> int:
        return self.values.index(0.0)

    @cached_property
    def nan_codes(self) -> tuple[int, ...]:
        return tuple(code for code, value in enumerate(self.values) if math.isnan(value))

    @property
    def magnitudes(self) -> int:
        """How many codes there are, a sign bit left aside."""
        return len(self.values)

    def is_nan(self, codes: torch.Tensor) -> torch.Tensor:
        """A format's NaNs are its highest magnitudes, or else stand in the place of a negative zero."""
        if not self.nan_codes:
            return torch.zeros_like(codes, dtype=torch.bool)
        if self.nan_codes == (self.magnitudes,):
            return codes == self.magnitudes
        return codes & (self.magnitudes - 1) >= self.nan_codes[0]

    def decode(self, codes: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The value of each code. A byte that is no code of this format gives NaN."""
        index = codes.view(torch.uint8) if codes.dtype == torch.int8 else codes
        return _table(self, codes.device, dtype).index_select(0, index.reshape(-1).int()).view(codes.shape)


@dataclass(frozen=True, eq=False)
class Minifloat(Format):
    """Sign, exponent and mantissa, with subnormals."""

    mantissa_bits: int
    min_exponent: int

    @property
    def sign_bit(self) -> int:
        return len(self.values) // 2

    @property
    def magnitudes(self) -> int:
        return self.sign_bit

    @property
    def has_negative_zero(self) -> bool:
        return self.values[self.sign_bit] == 0


@dataclass(frozen=True, eq=False)
class Integers(Format):
    """Two's complement in a whole byte. With fewer than 8 bits, the other bytes are no codes."""

    code_dtype = torch.int8

    @property
    def bits(self) -> int:
        return (len(self.levels) - 1).bit_length()

    @cached_property
    def nan_codes(self) -> tuple[int, ...]:
        return ()


@cache
def _table(format: Format, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    return torch.tensor(format.values + (math.nan,) * (256 - len(format.values)), dtype=dtype, device=device)


def _minifloat(exponent_bits: int, mantissa_bits: int, top: tuple[float, ...] = ()) -> Minifloat:
    """`top` replaces the highest magnitudes, for formats that spend codes on Inf and NaN."""
    min_exponent = 2 - 2 ** (exponent_bits - 1)
    steps = 2**mantissa_bits
    magnitudes = [math.ldexp(step / steps, min_exponent) for step in range(steps)]
    for binade in range(2**exponent_bits - 1):
        magnitudes += [math.ldexp(1 + step / steps, min_exponent + binade) for step in range(steps)]
    magnitudes[len(magnitudes) - len(top) :] = top
    values = (*magnitudes, *(-value for value in magnitudes))
    return Minifloat(f"e{exponent_bits}m{mantissa_bits}", values, mantissa_bits, min_exponent)


def _fnuz(exponent_bits: int, mantissa_bits: int) -> Minifloat:
    """AMD's variant: half the values, no Inf, and its one NaN in the place of a negative zero."""
    plain = _minifloat(exponent_bits, mantissa_bits)
    values = tuple(math.nan if code == plain.sign_bit else value / 2 for code, value in enumerate(plain.values))
    return Minifloat(f"{plain.name}fnuz", values, mantissa_bits, plain.min_exponent - 1)


def _integers(bits: int) -> Integers:
    numbers = (*range(128), *range(-128, 0))
    half = 2 ** (bits - 1)
    return Integers(f"int{bits}", tuple(float(number) if -half <= number < half else math.nan for number in numbers))


E2M1 = _minifloat(2, 1)
E2M3 = _minifloat(2, 3)
E3M2 = _minifloat(3, 2)
E4M3 = _minifloat(4, 3, top=(math.nan,))
E5M2 = _minifloat(5, 2, top=(math.inf, math.nan, math.nan, math.nan))
E8M0 = Format("e8m0", (*(math.ldexp(1.0, byte - 127) for byte in range(255)), math.nan))
MINIFLOATS = {format.name: format for format in (E2M1, E2M3, E3M2, E4M3, E5M2, _fnuz(4, 3), _fnuz(5, 2))}
INTEGERS = {format.name: format for format in map(_integers, range(2, 9))}


GAPS = 7


@cache
def gap_kinds(format: Format) -> tuple[int, ...]:
    """For each gap between neighbouring magnitudes, which of seven kinds it is of. E2M1 has just seven gaps.

    Otherwise: the gap from zero, other subnormal ones, a binade's first, its last, and the rest by thirds of the range.
    """
    gaps = sum(level > 0 for level in format.levels)
    if gaps == GAPS or not isinstance(format, Minifloat):
        return tuple(gap * GAPS // gaps for gap in range(gaps))
    per_binade = 2**format.mantissa_bits

    def kind(gap: int) -> int:
        if gap < per_binade:
            return min(gap, 1)
        if gap % per_binade in (0, per_binade - 1):
            return 3 if gap % per_binade else 2
        return 4 + 3 * (gap - per_binade) // (gaps - per_binade)

    return tuple(map(kind, range(gaps)))


def raw_bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, so that NaN equals itself and -0 differs from +0."""
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])
