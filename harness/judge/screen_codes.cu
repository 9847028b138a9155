// The per-element half of screen.py. A thread looks at one run of 16 elements. Macro: DTYPE.
#include "screen.cuh"

// `units` and `slacks` are by block. `amaxes` is by run: its amax, or -1 if a code may be wrong.
extern "C" __global__ void screen_codes(
    const Stored* __restrict__ x, const Words<16>* __restrict__ codes, const double* __restrict__ low,
    const double* __restrict__ high, const double* __restrict__ units, const float* __restrict__ slacks,
    float* __restrict__ amaxes, i64 runs, i64 runs_per_block) {
  const i64 run = i64(blockIdx.x) * blockDim.x + threadIdx.x, block = run / runs_per_block;
  if (run >= runs) return;
  Run<16> inputs;
  inputs.load(x + 16 * run, 16);
  const Words<16> stored = codes[run];
  amaxes[run] = are_nearest(inputs, stored, {low, high}, units[block], slacks[block]) ? __uint_as_float(inputs.amax()) : -1.0f;
}
