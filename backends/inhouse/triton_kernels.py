# type: ignore  # Kernel bodies are Triton's language, which Python's type checkers cannot follow.
"""Triton kernels for every recipe. They are compiled on a GPU and run in Triton's interpreter without one.

Maxima are taken on the integer bits of magnitudes, so NaN outranks Inf and Inf outranks every number. 16-bit and
FP8 input arrives as integers, because the interpreter's own conversions lose subnormals.
"""

import triton
import triton.language as tl

from ..machine.hardware import has_gpu

if has_gpu():
    jit, _max, _sum = triton.jit, tl.max, tl.sum
else:
    # TRITON_INTERPRET would do the same, but only if set before anything in the process imports Triton.
    from triton.runtime.interpreter import InterpretedFunction

    def jit(function: object = None, **_: object) -> object:
        return InterpretedFunction(function) if function else jit

    _max, _sum = jit(tl.max.fn), jit(tl.sum.fn)

INF = tl.constexpr(0x7F800000)
NAN = tl.constexpr(0x7FC00000)
FLOAT32_MAX = tl.constexpr(0x7F7FFFFF)


@jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@jit
def _float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@jit
def _e4m3_value(code: tl.tensor) -> tl.tensor:
    magnitude = code & 0x7F
    value = tl.where(magnitude < 8, magnitude.to(tl.float32) * 0.001953125, _float((magnitude + 960) << 20))
    return _float(tl.where(magnitude == 0x7F, NAN, _bits(value) | ((code >> 7) << 31)))


@jit
def _load(pointer: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    stored = tl.load(pointer, mask=mask, other=0)
    if DTYPE == "bf16":
        x = _float(stored.to(tl.int32) << 16)
    elif DTYPE == "fp16":
        x = stored.to(tl.float16, bitcast=True).to(tl.float32)
    elif DTYPE == "e4m3":
        x = _e4m3_value(stored.to(tl.int32))
    else:
        x = _float(stored)
    return x


@jit
def _round(u: tl.tensor, MANTISSA: tl.constexpr, MIN_EXPONENT: tl.constexpr, LARGEST: tl.constexpr) -> tuple:
    """The code and the value nearest to a magnitude. Adding a large power of two makes the hardware do the rounding."""
    magnitude = tl.minimum(tl.abs(u), LARGEST)
    binade = tl.maximum(_bits(magnitude) & INF, (127 + MIN_EXPONENT) << 23)
    magic = binade + ((23 - MANTISSA) << 23)
    total = magnitude + _float(magic)
    code = _bits(total) - magic + (binade >> (23 - MANTISSA)) - ((127 + MIN_EXPONENT) << MANTISSA)
    return code, total - _float(magic)


@jit
def _encode(u: tl.tensor, ELEMENT: tl.constexpr, NATIVE_FP8: tl.constexpr) -> tl.tensor:
    if NATIVE_FP8 and ELEMENT == "e4m3":
        code = u.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    elif NATIVE_FP8 and ELEMENT == "e5m2":
        code = u.to(tl.float8e5).to(tl.uint8, bitcast=True)
    elif ELEMENT == "int8":
        code = _bits(u + 12582912.0)  # Adding 1.5 * 2^23 rounds to a whole number, whose low byte is the code.
    elif ELEMENT == "e4m3":
        code = _round(u, 3, -6, 448.0)[0] | ((_bits(u) >> 24) & 128)
    elif ELEMENT == "e5m2":
        code = _round(u, 2, -14, 57344.0)[0] | ((_bits(u) >> 24) & 128)
    elif ELEMENT == "e3m2":
        code = _round(u, 2, -2, 28.0)[0] | ((_bits(u) >> 26) & 32)
    elif ELEMENT == "e2m3":
        code = _round(u, 3, 0, 7.5)[0] | ((_bits(u) >> 26) & 32)
    else:
        # The code is min(2a, a + 2, a/2 + 4, 7) rounded to an integer, and each line is rounded by adding 2^23.
        a = tl.abs(u)
        lines = tl.minimum(tl.fma(a, 2.0, 8388608.0), a + 8388610.0)
        code = _bits(tl.minimum(lines, tl.minimum(tl.fma(a, 0.5, 8388612.0), 8388615.0))) | ((_bits(u) >> 28) & 8)
    return code


@jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.full(x.shape, 1.0, tl.float32), x)


@jit
def _capped(x: tl.tensor) -> tl.tensor:
    return _float(tl.minimum(_bits(x), FLOAT32_MAX))


@jit
def _block_error(x: tl.tensor, ideal: tl.tensor, decode: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    """The error of one four-over-six candidate, summed as a tree of neighbouring pairs."""
    s = _round(ideal, 3, -6, 448.0)[1]
    magnitude = tl.abs(x)
    q = _round(magnitude * _capped(_reciprocal(s * decode)), 1, 0, 6.0)[1]
    error = tl.abs(q * s * decode - magnitude)
    if RULE == "absmax":
        error = _max(_max(error, 3, keep_dims=True), 1, keep_dims=True)
    else:
        if RULE == "mse":
            error = error * error
        for _ in tl.static_range(4):
            error = _sum(tl.reshape(error, (x.shape[0], x.shape[1], x.shape[2], error.shape[3] // 2, 2)), 4)
        if x.shape[1] == 16:
            for _ in tl.static_range(4):
                error = _sum(tl.reshape(error, (x.shape[0], error.shape[1] // 2, 2, x.shape[2], 1)), 2)
    return error


@jit
def _nvfp4_scale(
    x: tl.tensor,
    b: tl.tensor,
    of_tensor: tl.tensor,
    target: float,
    numerator: float,
    RULE: tl.constexpr,
    GIVEN: tl.constexpr,
) -> tuple:
    if GIVEN:
        encode = of_tensor
        finite = _bits(b) < INF
    else:
        encode = _capped(tl.div_rn(numerator, tl.where(of_tensor == 0, numerator, of_tensor)))
        finite = _bits(of_tensor) < INF
    decode = _reciprocal(encode)
    ideal = tl.div_rn(b, target) * encode
    if RULE != "static":
        four = _block_error(x, ideal * 1.5, decode, RULE) < _block_error(x, ideal, decode, RULE)
        ideal = tl.where(four, ideal * 1.5, ideal)
    code, s = _round(ideal, 3, -6, 448.0)
    return tl.where(finite, code, 0x7F), _capped(_reciprocal(s * decode)), finite & (code != 0)


@jit
def _mx_scale(b: tl.tensor, carry: int) -> tuple:
    finite = _bits(b) < INF
    byte = tl.maximum((_bits(b) + carry) >> 23, 0)
    return tl.where(finite, byte, 255), _float((254 - byte) << 23), finite


@jit
def _fp8_scale(b: tl.tensor, target: float, cap: float, mask: int) -> tuple:
    finite = _bits(b) < INF
    e = tl.div_rn(target, b)
    e = tl.where(b == 0, 1.0, _float(_bits(tl.where(_bits(e) == INF, cap, e)) & mask))
    return _float(tl.where(finite, _bits(_reciprocal(e)), NAN)), e, finite


@jit
def _integer_scale(b: tl.tensor, target: float) -> tuple:
    finite = _bits(b) < INF
    scale = tl.div_rn(b, target)
    multiplier = tl.where(scale == 0, 1.0, _capped(tl.div_rn(target, b)))
    return _float(tl.where(finite, _bits(tl.where(scale == 0, 1.0, scale)), NAN)), multiplier, finite


@jit(do_not_specialize=["rows", "scale_columns", "tiles_across", "carry", "mask", "across"])
def quantize_minifloat(
    x_pointer: tl.tensor,
    input_scales: tl.tensor,
    of_tensor: tl.tensor,
    bands: tl.tensor,
    codes_pointer: tl.tensor,
    scales_pointer: tl.tensor,
    rows: tl.int64,
    columns: tl.int64,
    code_columns: tl.int64,
    across: tl.int64,
    scale_columns: tl.int64,
    tiles_across: int,
    target: float,
    numerator: float,
    cap: float,
    carry: int,
    mask: int,
    SCHEME: tl.constexpr,
    RULE: tl.constexpr,
    GIVEN: tl.constexpr,
    ELEMENT: tl.constexpr,
    DTYPE: tl.constexpr,
    SWIZZLED: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    """One program quantizes a tile of DOWN by ACROSS blocks."""
    ROWS: tl.constexpr = DOWN * BLOCK_ROWS
    COLUMNS: tl.constexpr = ACROSS * BLOCK_COLUMNS
    tile_row = (tl.program_id(0) // tiles_across).to(tl.int64)
    tile_column = (tl.program_id(0) % tiles_across).to(tl.int64)
    row = tile_row * ROWS + tl.arange(0, ROWS)[:, None]
    column = tile_column * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < columns)
    x = _load(x_pointer + row * columns + column, inside, DTYPE)
    if DTYPE == "e4m3":
        scale_offset = row * ((columns + 127) // 128) + column // 128
        bits = _bits(x * tl.load(input_scales + scale_offset, mask=inside, other=0.0))
        x = _float(tl.where((bits & 0x7FFFFFFF) > INF, NAN, (bits + 0x7FFF + ((bits >> 16) & 1)) & -65536))

    x = tl.reshape(x, (DOWN, BLOCK_ROWS, ACROSS, BLOCK_COLUMNS))
    if SCHEME == "tensor":
        b = tl.load(of_tensor)
    else:
        b = _float(_max(_max(_bits(x) & 0x7FFFFFFF, 3, keep_dims=True), 1, keep_dims=True))
    if SCHEME == "nvfp4":
        scale, multiplier, live = _nvfp4_scale(x, b, tl.load(of_tensor), target, numerator, RULE, GIVEN)
    elif SCHEME == "mx":
        scale, multiplier, live = _mx_scale(b, carry)
    else:
        scale, multiplier, live = _fp8_scale(b, target, cap, mask)
    codes = tl.reshape(_encode(tl.where(live, x * multiplier, 0.0), ELEMENT, NATIVE_FP8), (ROWS, COLUMNS))

    if ELEMENT == "e2m1":
        low, high = tl.split(tl.reshape(codes, (ROWS, COLUMNS // 2, 2)))
        codes = low | (high << 4)
        column = tile_column * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)[None, :]
    if BLOCK_COLUMNS == 1:
        start, length = tl.load(bands + 2 * tile_row), tl.load(bands + 2 * tile_row + 1)
        if RULE == "whole-bands":
            start, length = start // 128 * 128, length // 128 * 128  # Tells the compiler that stores are aligned.
            inside = column < columns
        tl.store(codes_pointer + start + column * length + tl.arange(0, ROWS)[:, None], codes.to(tl.uint8), mask=inside)
    else:
        written = (row < rows) & (column < code_columns)
        tl.store(codes_pointer + row * code_columns + column, codes.to(tl.uint8), mask=written)

    if SCHEME == "tensor":
        tl.store(scales_pointer, scale, mask=tl.program_id(0) == 0)
    else:
        r = tile_row * DOWN + tl.arange(0, DOWN)[:, None]
        c = tile_column * ACROSS + tl.arange(0, ACROSS)[None, :]
        if SWIZZLED:
            offset = (r >> 7) * 128 * scale_columns + (c >> 2) * 512 + (r & 31) * 16 + ((r >> 5) & 3) * 4 + (c & 3)
        else:
            offset = r * scale_columns + c
        scale = tl.reshape(scale, (DOWN, ACROSS)).to(scales_pointer.dtype.element_ty)
        tl.store(scales_pointer + offset, scale, mask=(r * BLOCK_ROWS < rows) & (c < across))


@jit(do_not_specialize=["rows", "mask"])
def quantize_whole_rows(
    x_pointer: tl.tensor,
    codes_pointer: tl.tensor,
    scales_pointer: tl.tensor,
    rows: tl.int64,
    columns: tl.int64,
    target: float,
    cap: float,
    mask: int,
    ELEMENT: tl.constexpr,
    DTYPE: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    MORE_TILES: tl.constexpr,
) -> None:
    """One program takes HEIGHT rows. Their first WIDTH columns stay in registers, and any others are read twice."""
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    offset = row * columns + column
    x = _load(x_pointer + offset, (row < rows) & (column < columns), DTYPE)
    b = _max(_bits(x) & 0x7FFFFFFF, 1, keep_dims=True)
    if MORE_TILES:
        for start in range(WIDTH, columns, WIDTH):
            more = _load(x_pointer + offset + start, (row < rows) & (column + start < columns), DTYPE)
            b = tl.maximum(b, _max(_bits(more) & 0x7FFFFFFF, 1, keep_dims=True))

    if ELEMENT == "int8":
        scale, multiplier, live = _integer_scale(_float(b), target)
    else:
        scale, multiplier, live = _fp8_scale(_float(b), target, cap, mask)
    tl.store(scales_pointer + row, scale, mask=row < rows)

    codes = _encode(tl.where(live, x * multiplier, 0.0), ELEMENT, NATIVE_FP8)
    tl.store(codes_pointer + offset, codes.to(tl.uint8), mask=(row < rows) & (column < columns))
    if MORE_TILES:
        for start in range(WIDTH, columns, WIDTH):
            inside = (row < rows) & (column + start < columns)
            more = _load(x_pointer + offset + start, inside, DTYPE)
            more_codes = _encode(tl.where(live, more * multiplier, 0.0), ELEMENT, NATIVE_FP8)
            tl.store(codes_pointer + offset + start, more_codes.to(tl.uint8), mask=inside)


@jit
def amax(x_pointer: tl.tensor, result: tl.tensor, count: tl.int64, DTYPE: tl.constexpr, SIZE: tl.constexpr) -> None:
    """Raises the int32 at `result` to the bits of the largest magnitude."""
    offset = tl.program_id(0).to(tl.int64) * SIZE + tl.arange(0, SIZE)
    largest = _max(_bits(_load(x_pointer + offset, offset < count, DTYPE)) & 0x7FFFFFFF, 0)
    tl.atomic_max(result, tl.where(largest > INF, NAN, largest), sem="relaxed")


@jit(do_not_specialize=["shift", "middle"])
def quantize_codebook(
    x_pointer: tl.tensor,
    table: tl.tensor,
    codes_pointer: tl.tensor,
    scales_pointer: tl.tensor,
    count: tl.int64,
    code_bytes: tl.int64,
    shift: int,
    middle: int,
    DTYPE: tl.constexpr,
    PACKED: tl.constexpr,
    LOW_RANKS: tl.constexpr,
    HIGH_RANKS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """See `lookup` for the table. LOW_RANKS and HIGH_RANKS are the halves of its permutation."""
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    offset = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    x = _load(x_pointer + offset, offset < count, DTYPE)
    b = _max(_bits(x) & 0x7FFFFFFF, 1, keep_dims=True)
    tl.store(scales_pointer + block, _float(tl.where(b < INF, b, NAN)), mask=block * BLOCK < count)

    u = _bits(tl.where(b < INF, x * _reciprocal(_float(tl.maximum(b, 0x006CE3EE))), 0.0))  # amax is floored at 1e-38
    key = u ^ ((u >> 31) & 0x7FFFFFFF)
    codes = (tl.load(table + middle + (key >> shift)) + key) >> shift
    if LOW_RANKS != 0:
        codes = (tl.where(codes < 8, LOW_RANKS, HIGH_RANKS) >> ((codes & 7) * 4)) & 15
    if PACKED:
        high, low = tl.split(tl.reshape(codes, (BLOCKS, BLOCK // 2, 2)))
        codes = (high << 4) | low
        offset = block * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :]
    tl.store(codes_pointer + offset, codes.to(tl.uint8), mask=offset < code_bytes)


@jit
def dequantize_codebook(
    codes_pointer: tl.tensor,
    scales_pointer: tl.tensor,
    entries: tl.tensor,
    values_pointer: tl.tensor,
    count: tl.int64,
    PACKED: tl.constexpr,
    BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    offset = tl.program_id(0).to(tl.int64) * SIZE + tl.arange(0, SIZE)
    inside = offset < count
    if PACKED:
        pair = tl.load(codes_pointer + offset // 2, mask=inside, other=0).to(tl.int32)
        codes = tl.where(offset % 2 == 0, pair >> 4, pair & 15)
    else:
        codes = tl.load(codes_pointer + offset, mask=inside, other=0).to(tl.int32)
    scales = tl.load(scales_pointer + offset // BLOCK, mask=inside, other=0.0)
    tl.store(values_pointer + offset, tl.load(entries + codes) * scales, mask=inside)
