// The fused form of layouts.unpack. A thread turns 8 bytes into 16 codes.
#define DTYPE FP32
#include "memory.cuh"

extern "C" __global__ void unpack_nibbles(const u8* __restrict__ packed, u8* __restrict__ codes, i64 count, i64 high_first) {
  const i64 first = (i64(blockIdx.x) * blockDim.x + threadIdx.x) * 8;
  Words<8> pairs = {};
  if (first + 8 <= count) pairs = *reinterpret_cast<const Words<8>*>(packed + first);
  else
#pragma unroll
    for (int i = 0; i < 8; ++i)
      if (first + i < count) pairs.word[i / 4] |= u32(packed[first + i]) << 8 * (i % 4);
  Words<16> spread;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const u32 low = pairs.word[i] & 0x0F0F0F0F, high = pairs.word[i] >> 4 & 0x0F0F0F0F;
    const u32 even = high_first ? high : low, odd = high_first ? low : high;
    spread.word[2 * i] = __byte_perm(even, odd, 0x5140);
    spread.word[2 * i + 1] = __byte_perm(even, odd, 0x7362);
  }
  store(codes + 2 * first, spread, 2 * (count - first));
}
