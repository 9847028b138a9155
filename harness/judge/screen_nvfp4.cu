// All of screen.py for NVFP4, whose blocks are too small to check their scales in torch.
// A thread looks at one run of 16 elements, and a block has RUNS runs. Macros: INPUT, RULE, RUNS.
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

// Among the threads that look at one block.
__device__ inline float largest_in_block(float value) {
#pragma unroll
  for (int step = RUNS / 2; step > 0; step /= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, step));
  return value;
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

// The tables are by code, for E2M1 and then for E4M3.
// `amaxes` has the tensor's amax for each block, `amax_stride` apart.
extern "C" __global__ void screen_nvfp4(
    const uint4* __restrict__ x, const uint4* __restrict__ codes, const unsigned char* __restrict__ scales,
    const double* __restrict__ amaxes, long long amax_stride, const double* __restrict__ low,
    const double* __restrict__ high, const double* __restrict__ value, const double* __restrict__ scale_low,
    const double* __restrict__ scale_high, const double* __restrict__ scale_value, bool* __restrict__ cleared,
    long long blocks, float target, float numerator, float slack) {
  // Threads past the end repeat the last block, since every thread of a warp takes part in its shuffles.
  const long long thread = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  const long long block = min(thread / RUNS, blocks - 1);
  const long long run = block * RUNS + thread % RUNS;
  const Inputs inputs(x, run);
  const Codes stored(codes, run);
  const unsigned scale_byte = scales[block];

  const double scale = scale_value[scale_byte];
  const double tensor_scale = amaxes[block * amax_stride] / numerator;
  const double unit = scale * tensor_scale;
  const double ideal = double(largest_in_block(largest_magnitude(inputs))) / target / tensor_scale;
  auto fits = [&](double wanted) {
    const bool minimum = (scale == 0x1p-9 || scale == 0x1p-6) && wanted <= scale;
    return scale_byte < 0x80 && (minimum || Intervals{scale_low, scale_high}.hold(scale_byte, wanted, slack));
  };
  const bool six = fits(ideal);
  const bool exact = is_power_of_two(scale) && is_power_of_two(unit);
  bool clear = (six || (RULE != STATIC && fits(1.5 * ideal))) &&
               are_nearest(inputs, stored, {low, high}, unit, exact ? 0 : slack);

  if (RULE != STATIC) {
    const double rival = nearest<3, -6>(six ? 1.5 * ideal : ideal, 448) * tensor_scale;
    const double per_rival = rival ? 1 / rival : 0;
    const double own_error = block_error([&](int i) { return value[stored.at[i]] * unit - inputs.at[i].value(); });
    const double rival_error = block_error([&](int i) {
      const float magnitude = fabsf(inputs.at[i].value());
      return nearest<1, 0>(magnitude * per_rival, 6) * rival - magnitude;
    });
    clear &= own_error <= rival_error * (1 + 0x1p-30);
  }
  const bool doubted = largest_in_block(!clear) > 0;
  if (thread % RUNS == 0 && thread / RUNS < blocks) cleared[block] = !doubted;
}
