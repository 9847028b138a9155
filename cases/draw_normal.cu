// The fused form of stream.hashed and stream.to_normal. A thread draws 8 values. Macro: DTYPE.
#include "memory.cuh"

__device__ inline u32 mix(u32 word) {
  word = (word ^ word >> 16) * 0x21F0AAAD;
  word = (word ^ word >> 15) * 0x735A2D97;
  return word ^ word >> 15;
}

__device__ inline u32 narrowed(float value) {
  u16 bits = 0;
  if (DTYPE == BF16) asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  if (DTYPE == FP16) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return DTYPE == FP32 ? __float_as_uint(value) : bits;
}

extern "C" __global__ void draw_normal(
    Stored* __restrict__ out, const float2* __restrict__ cells, i64 count, i64 key0, i64 key1, float deviation) {
  const i64 first = (i64(blockIdx.x) * blockDim.x + threadIdx.x) * 8;
  const u32 low_part = u32(first) ^ u32(key0), high_part = u32(first >> 32) + u32(key1);
  Words<Run<8>::BYTES> drawn = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const u32 word = mix(mix(low_part ^ i) + high_part);
    const u32 bits = __float_as_uint(__uint2float_rn(word >> 1 | 1));
    const float2 cell = __ldg(cells - 127 * 32 + (bits >> 18));
    const float within = __uint_as_float((bits & 0x3FFFF) << 5 | 0x3F800000) - 1.0f;
    const float magnitude = cell.x + cell.y * within;
    const u32 stored = narrowed(__uint_as_float(__float_as_uint(magnitude) ^ word << 31) * deviation);
    drawn.word[i / Run<8>::PER_WORD] |= stored << i % Run<8>::PER_WORD * Run<8>::BITS;
  }
  store(reinterpret_cast<u8*>(out + first), drawn, (count - first) * i64(sizeof(Stored)));
}
