// FP8 in 128x1 blocks, stored transposed and split by expert. Macros: DTYPE, ELEMENT.
//
// A thread holds 16 rows of 4 columns, so the transpose happens in registers: each of its columns is one 16-byte
// store, and 8 neighbouring threads make up a block. A thread block covers 128 rows by 128 columns.
#include "scales.cuh"

// E4M3 input is decoded under its 1x128 scale and rounded to bf16.
__device__ inline float decoded(float value, float scale) {
  u16 rounded;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded) : "f"(value * scale));
  return __uint_as_float(u32(rounded) << 16);
}

// `bands` has, for each 128 rows, the offset of their first code and the length of their expert's rows.
extern "C" __global__ void __launch_bounds__(256) quantize_columns(
    const Stored* __restrict__ x, const float* __restrict__ input_scales, const i64* __restrict__ bands,
    u8* __restrict__ codes, u32* __restrict__ scales, i64 rows, i64 columns, float target, float cap, i64 mask) {
  const u32 tiles_across = u32((columns + 127) / 128);
  const i64 band = blockIdx.x / tiles_across, tile = blockIdx.x % tiles_across;
  const int lane = threadIdx.x % 8;
  const i64 row = band * 128 + lane * 16, column = tile * 128 + threadIdx.x / 8 * 4;

  Run<4> values[16];
  const Stored* source = x + row * columns + column;
  if (row + 16 <= rows && columns % 4 == 0 && column < columns) {  // Apart, so that all 16 loads are in flight at once.
#pragma unroll
    for (int r = 0; r < 16; ++r) values[r].raw = *reinterpret_cast<const Words<Run<4>::BYTES>*>(source + r * columns);
  } else {
#pragma unroll
    for (int r = 0; r < 16; ++r) values[r].load(source + r * columns, row + r < rows ? columns - column : 0);
  }
  const i64 start = bands[2 * band], length = bands[2 * band + 1];

#pragma unroll
  for (int c = 0; c < 4; ++c) {
    float u[16];
    u32 amax = 0;
#pragma unroll
    for (int r = 0; r < 16; ++r) {
      u[r] = DTYPE == E4M3 ? decoded(values[r][c], input_scales[(row + r) * tiles_across + tile]) : values[r][c];
      amax = max(amax, __float_as_uint(u[r]) & MAGNITUDE);
    }
    const Scale scale = fp8_scale(group_max<8>(amax), target, cap, u32(mask));
#pragma unroll
    for (int r = 0; r < 16; ++r) u[r] *= scale.multiplier;
    Words<16> encoded;
#pragma unroll
    for (int i = 0; i < 4; ++i) encoded.word[i] = scale.live ? encode4(u + 4 * i) : 0;
    if (column + c >= columns) continue;
    store(codes + start + (column + c) * length + lane * 16, encoded, rows - row);
    if (lane == 0) scales[band * columns + column + c] = scale.stored;
  }
}
