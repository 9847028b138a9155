// All of screen.py for NVFP4, whose blocks are too small to check their scales in torch.
// A thread looks at one run of 16 elements, and a block has RUNS runs. Macros: DTYPE, RULE, RUNS.
#include "screen.cuh"

#define STATIC 0
#define MSE 1
#define MAE 2
#define ABSMAX 3

__device__ inline bool is_power_of_two(double value) { return value > 0 && __double_as_longlong(value) << 12 == 0; }

// The value nearest to a magnitude, in a format that has subnormals and saturates.
template <int MANTISSA, int MIN_EXPONENT> __device__ inline double nearest(double magnitude, double largest) {
  const int step = max((__double2hiint(magnitude) >> 20 & 0x7FF) - 1023, MIN_EXPONENT) - MANTISSA;
  const double steps = rint(magnitude * __hiloint2double((1023 - step) << 20, 0));
  return fmin(steps * __hiloint2double((1023 + step) << 20, 0), largest);
}

__device__ inline double joined(double a, double b) { return RULE == ABSMAX ? fmax(a, b) : a + b; }

template <typename Distance> __device__ inline double block_error(Distance distance) {
  double error = 0;
#pragma unroll
  for (int i = 0; i < 16; ++i) error = joined(error, RULE == MSE ? distance(i) * distance(i) : fabs(distance(i)));
#pragma unroll
  for (int step = 1; step < RUNS; step *= 2) error = joined(error, __shfl_xor_sync(~0u, error, step));
  return error;
}

// The tables are by code, for E2M1 and then for E4M3. `amaxes` has the tensor's amax for each block, `amax_stride` apart.
extern "C" __global__ void screen_nvfp4(
    const Stored* __restrict__ x, const Words<16>* __restrict__ codes, const u8* __restrict__ scales,
    const float* __restrict__ amaxes, i64 amax_stride, const double* __restrict__ low, const double* __restrict__ high,
    const double* __restrict__ value, const double* __restrict__ scale_low, const double* __restrict__ scale_high,
    const double* __restrict__ scale_value, bool* __restrict__ cleared, i64 blocks, float target, float numerator, float slack) {
  // Threads past the end repeat the last block, since every thread of a warp takes part in its shuffles.
  const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x, block = min(thread / RUNS, blocks - 1);
  const i64 run = block * RUNS + thread % RUNS;
  Run<16> inputs;
  inputs.load(x + 16 * run, 16);
  const Words<16> stored = codes[run];
  const u32 scale = scales[block];

  const double s = scale_value[scale], tensor_scale = double(amaxes[block * amax_stride]) / numerator;
  const double unit = s * tensor_scale;
  const double ideal = double(__uint_as_float(group_max<RUNS>(inputs.amax()))) / target / tensor_scale;
  auto fits = [&](double wanted) {
    const bool minimum = (s == 0x1p-9 || s == 0x1p-6) && wanted <= s;
    return scale < 0x80 && (minimum || Intervals{scale_low, scale_high}.hold(scale, wanted, slack));
  };
  const bool six = fits(ideal), exact = is_power_of_two(s) && is_power_of_two(unit);
  bool clear = (six || (RULE != STATIC && fits(1.5 * ideal))) && are_nearest(inputs, stored, {low, high}, unit, exact ? 0 : slack);

  if (RULE != STATIC) {
    const double rival = nearest<3, -6>(six ? 1.5 * ideal : ideal, 448) * tensor_scale, per_rival = rival ? 1 / rival : 0;
    const double own_error = block_error([&](int i) { return value[code_at(stored, i)] * unit - inputs[i]; });
    const double rival_error =
        block_error([&](int i) { return nearest<1, 0>(fabsf(inputs[i]) * per_rival, 6) * rival - fabsf(inputs[i]); });
    clear &= own_error <= rival_error * (1 + 0x1p-30);
  }
  const bool doubted = group_max<RUNS>(!clear);
  if (thread % RUNS == 0 && thread / RUNS < blocks) cleared[block] = !doubted;
}
