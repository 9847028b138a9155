// The per-element half of screen.py. A thread looks at one run of 16 elements. Macro: INPUT.
#include "screen.cuh"

// `units`, `slacks` and any `zero_points` are by block. `amaxes` is by run: its amax, or -1 if a code may be wrong.
extern "C" __global__ void screen_codes(
    const uint4* __restrict__ x, const uint4* __restrict__ codes, const double* __restrict__ low,
    const double* __restrict__ high, const double* __restrict__ units, const int* __restrict__ zero_points,
    const float* __restrict__ slacks, float* __restrict__ amaxes, long long runs, long long runs_per_block) {
  const long long run = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (run >= runs) return;
  const long long block = run / runs_per_block;
  const Inputs inputs(x, run);
  const double zero_point = zero_points ? zero_points[block] : 0;
  const bool nearest = are_nearest(inputs, Codes(codes, run), {low, high}, units[block], slacks[block], zero_point);
  amaxes[run] = nearest ? largest_magnitude(inputs) : -1.0f;
}
