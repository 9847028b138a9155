// The fused form of stages.count_differences: adds to `totals[place]`. A thread compares 64 bytes.
// Macro: ELEMENT_BYTES, which is 1 or 4. It includes nothing from the kernels whose outputs it compares.

__device__ inline unsigned differing(unsigned ours, unsigned theirs) {
  return ELEMENT_BYTES == 4 ? ours != theirs : __popc(__vcmpne4(ours, theirs)) / 8;
}

template <int BYTES> struct Element { using Bits = unsigned; };
template <> struct Element<1> { using Bits = unsigned char; };
using Bits = Element<ELEMENT_BYTES>::Bits;

extern "C" __global__ void count_differences(
    const Bits* __restrict__ ours, const Bits* __restrict__ theirs, unsigned long long* totals, long long place,
    long long elements) {
  constexpr int PER_VECTOR = 16 / ELEMENT_BYTES;
  unsigned count = 0;
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const long long first = (((long long)blockIdx.x * 4 + step) * blockDim.x + threadIdx.x) * PER_VECTOR;
    if (first + PER_VECTOR <= elements) {
      const uint4 a = *reinterpret_cast<const uint4*>(ours + first);
      const uint4 b = *reinterpret_cast<const uint4*>(theirs + first);
      count += differing(a.x, b.x) + differing(a.y, b.y) + differing(a.z, b.z) + differing(a.w, b.w);
    } else {
#pragma unroll 1
      for (long long i = first; i < elements; ++i) count += ours[i] != theirs[i];
    }
  }
  count = __reduce_add_sync(~0u, count);
  if (threadIdx.x % 32 == 0 && count) atomicAdd(totals + place, (unsigned long long)count);
}
