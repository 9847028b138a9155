// The per-element half of screen.py. A thread looks at one run of 16 elements. Macros: DTYPE, RULE.
#include "memory.cuh"

#define STATIC 0
#define MSE 1
#define MAE 2
#define ABSMAX 3

__device__ inline double accumulate(double error, double distance) {
  return RULE == ABSMAX ? fmax(error, distance) : error + (RULE == MSE ? distance * distance : distance);
}

// The distance from a magnitude to the nearest E2M1 value.
__device__ inline double e2m1_distance(double u) {
  const double step = u < 2 ? 0.5 : u < 4 ? 1 : 2, per_step = u < 2 ? 2 : u < 4 ? 1 : 0.5;
  return fabs(fmin(rint(u * per_step) * step, 6.0) - u);
}

// `low`, `high` and `value` are by code. `units`, `slacks` and `rivals` are by block. The outputs are by run: its amax,
// or -1 if a code may be wrong, and for four-over-six the errors of the stored candidate and of its rival.
extern "C" __global__ void screen_codes(
    const Stored* __restrict__ x, const u8* __restrict__ codes, const double* __restrict__ low,
    const double* __restrict__ high, const double* __restrict__ value, const double* __restrict__ units,
    const float* __restrict__ slacks, const double* __restrict__ rivals, float* __restrict__ amaxes,
    double2* __restrict__ errors, i64 runs, i64 runs_per_block) {
  const i64 run = i64(blockIdx.x) * blockDim.x + threadIdx.x, block = run / runs_per_block;
  if (run >= runs) return;
  Run<16> inputs;
  inputs.load(x + 16 * run, 16);
  const Words<16> stored = reinterpret_cast<const Words<16>*>(codes)[run];
  const double unit = units[block], per_unit = 1 / unit, slack = slacks[block];
  const double rival = RULE == STATIC ? 1 : rivals[block], per_rival = 1 / rival;

  bool clear = true;
  double own_error = 0, rival_error = 0;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const u32 code = stored.word[i / 4] >> 8 * (i % 4) & 0xFF;
    const double input = inputs[i], u = input * per_unit, margin = fabs(u) * slack;
    const bool odd_at_tie = slack == 0 && code % 2 && (u == low[code] || u == high[code]);
    clear &= unit == 0 ? low[code] < high[code] : low[code] <= u + margin && u - margin <= high[code] && !odd_at_tie;
    if (RULE != STATIC) {
      own_error = accumulate(own_error, fabs(value[code] * unit - input));
      rival_error = accumulate(rival_error, e2m1_distance(fabs(input) * per_rival) * rival);
    }
  }
  amaxes[run] = clear ? __uint_as_float(inputs.amax()) : -1.0f;
  if (RULE != STATIC) errors[run] = {own_error, rival_error};
}
