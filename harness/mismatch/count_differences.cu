// The fused form of stages.count_differences: adds to `totals[place]`. A thread compares 64 bytes.
// Macro: ELEMENT_BYTES.
#define DTYPE FP32
#include "memory.cuh"

extern "C" __global__ void count_differences(
    const u8* __restrict__ ours, const u8* __restrict__ theirs, unsigned long long* totals, i64 place, i64 bytes) {
  u32 count = 0;
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const i64 first = ((i64(blockIdx.x) * 4 + step) * blockDim.x + threadIdx.x) * 16;
    Words<16> a = {}, b = {};
    if (first + 16 <= bytes) {
      a = *reinterpret_cast<const Words<16>*>(ours + first);
      b = *reinterpret_cast<const Words<16>*>(theirs + first);
    } else {
#pragma unroll
      for (int i = 0; i < 16; ++i)
        if (first + i < bytes) a.word[i / 4] |= u32(ours[first + i] ^ theirs[first + i]) << 8 * (i % 4);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      count += ELEMENT_BYTES == 4 ? a.word[i] != b.word[i] : __popc(__vcmpne4(a.word[i], b.word[i])) / 8;
  }
  count = __reduce_add_sync(~0u, count);
  if (threadIdx.x % 32 == 0 && count) atomicAdd(totals + place, (unsigned long long)count);
}
