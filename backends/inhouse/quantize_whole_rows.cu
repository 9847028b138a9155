// FP8 and INT8 with one scale for each row. Macros: DTYPE, ELEMENT.
//
// A thread block takes a row. Each thread keeps its first HELD runs of 16 elements in registers, so a row of up to
// 32,768 elements is read once. Only what lies beyond that is read twice.
#include "scales.cuh"

constexpr int HELD = 2;

__device__ inline u32 row_max(u32 value) {
  __shared__ u32 of_warp[32];
  value = __reduce_max_sync(~0u, value);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return __reduce_max_sync(~0u, threadIdx.x % 32 < blockDim.x / 32 ? of_warp[threadIdx.x % 32] : 0);
}

__device__ inline void write(u8* __restrict__ target, const Run<16>& values, const Scale& scale, i64 available) {
  float u[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) u[i] = values[i] * scale.multiplier;
  Words<16> codes;
#pragma unroll
  for (int i = 0; i < 4; ++i) codes.word[i] = scale.live ? encode4(u + 4 * i) : 0;
  store(target, codes, available);
}

extern "C" __global__ void __launch_bounds__(1024) quantize_whole_rows(
    const Stored* __restrict__ x, u8* __restrict__ codes, u32* __restrict__ scales, i64 columns, float target, float cap,
    i64 mask) {
  x += blockIdx.x * columns;
  codes += blockIdx.x * columns;
  const int first = threadIdx.x * 16;
  const int stride = blockDim.x * 16;

  Run<16> held[HELD] = {};
#pragma unroll
  for (int run = 0; run < HELD; ++run)
    if (const int column = first + run * stride; column < columns) held[run].load(x + column, columns - column);
  u32 amax = 0;
#pragma unroll
  for (int run = 0; run < HELD; ++run) amax = max(amax, held[run].amax());
  for (i64 column = first + HELD * stride; column < columns; column += stride) {
    Run<16> values;
    values.load(x + column, columns - column);
    amax = max(amax, values.amax());
  }

  amax = row_max(amax);
  const Scale scale = ELEMENT == INT8 ? integer_scale(amax, target) : fp8_scale(amax, target, cap, u32(mask));
  if (threadIdx.x == 0) scales[blockIdx.x] = scale.stored;

#pragma unroll
  for (int run = 0; run < HELD; ++run)
    if (const int column = first + run * stride; column < columns) write(codes + column, held[run], scale, columns - column);
  for (i64 column = first + HELD * stride; column < columns; column += stride) {
    Run<16> values;
    values.load(x + column, columns - column);
    write(codes + column, values, scale, columns - column);
  }
}
