// What both screens do with a run of 16 elements. Macro: INPUT, which is BF16, FP16 or FP32.
// It reads its input with code of its own, so that a kernel's fault in loading cannot clear that kernel's output.
#pragma once

struct BF16 {
  unsigned short bits;
  __device__ float value() const { return __uint_as_float(unsigned(bits) << 16); }
};

struct FP16 {
  unsigned short bits;
  __device__ float value() const {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
    return wide;
  }
};

struct FP32 {
  float number;
  __device__ float value() const { return number; }
};

// Sixteen values in a row. The launcher sees to it that they are all there, and start on a 16-byte boundary.
template <typename Value> union Sixteen {
  uint4 vectors[sizeof(Value)];
  Value at[16];

  __device__ Sixteen(const uint4* __restrict__ tensor, long long run) {
#pragma unroll
    for (int i = 0; i < sizeof(Value); ++i) vectors[i] = tensor[run * sizeof(Value) + i];
  }
};

using Inputs = Sixteen<INPUT>;
using Codes = Sixteen<unsigned char>;

// It passes over NaN. That does no harm, since the judge accuses no block that holds one.
__device__ inline float largest_magnitude(const Inputs& inputs) {
  float largest = 0;
#pragma unroll
  for (int i = 0; i < 16; ++i) largest = fmaxf(largest, fabsf(inputs.at[i].value()));
  return largest;
}

// By code: the ends of the interval of values that are nearest to it, or NaN if it is no finite code.
struct Intervals {
  const double* __restrict__ low;
  const double* __restrict__ high;

  __device__ bool hold(unsigned code, double scaled, double slack, double zero_point = 0) const {
    const double margin = (fabs(scaled) + 2 * fabs(zero_point)) * slack;
    const bool odd_at_tie = slack == 0 && code % 2 && (scaled == low[code] || scaled == high[code]);
    return low[code] <= scaled + margin && scaled - margin <= high[code] && !odd_at_tie;
  }
};

// Under a unit of zero, any finite code will do.
__device__ inline bool are_nearest(
    const Inputs& inputs, const Codes& codes, Intervals intervals, double unit, double slack, double zero_point = 0) {
  const double per_unit = 1 / unit;
  bool nearest = true;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const unsigned code = codes.at[i];
    nearest &= unit == 0 ? intervals.low[code] < intervals.high[code]
                         : intervals.hold(code, fma(double(inputs.at[i].value()), per_unit, zero_point), slack, zero_point);
  }
  return nearest;
}
