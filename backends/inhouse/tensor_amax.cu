// Raises `result`, which starts at zero, to the bits of the tensor's largest magnitude. Macro: DTYPE.
#include "memory.cuh"

constexpr int THREADS = 256, RUNS = 8, RUN = 8;

extern "C" __global__ void __launch_bounds__(THREADS) tensor_amax(const Stored* __restrict__ x, u32* result, i64 count) {
  const i64 first = (i64(blockIdx.x) * THREADS * RUNS + threadIdx.x) * RUN;
  Run<RUN> values[RUNS];
  if (first + ((RUNS - 1) * THREADS + 1) * RUN <= count) {  // Apart, so that all the loads are in flight at once.
#pragma unroll
    for (int run = 0; run < RUNS; ++run)
      values[run].raw = reinterpret_cast<const Words<Run<RUN>::BYTES>*>(x + first)[run * THREADS];
  } else {
#pragma unroll
    for (int run = 0; run < RUNS; ++run)
      values[run].load(x + first + run * THREADS * RUN, count - first - run * THREADS * RUN);
  }
  u32 amax = 0;
#pragma unroll
  for (int run = 0; run < RUNS; ++run) amax = max(amax, values[run].amax());
  amax = group_max<THREADS>(amax);
  if (threadIdx.x == 0) atomicMax(result, amax > INF_BITS ? NAN_BITS : amax);
}
