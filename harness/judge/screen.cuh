// What both screens ask of a run of 16 codes.
#pragma once
#include "memory.cuh"

// By code: the ends of the interval of values that are nearest to it, or NaN if it is no finite code.
struct Intervals {
  const double* __restrict__ low;
  const double* __restrict__ high;

  __device__ bool hold(u32 code, double u, double slack) const {
    const double margin = fabs(u) * slack;
    const bool odd_at_tie = slack == 0 && code % 2 && (u == low[code] || u == high[code]);
    return low[code] <= u + margin && u - margin <= high[code] && !odd_at_tie;
  }
};

__device__ inline u32 code_at(const Words<16>& codes, int i) { return codes.word[i / 4] >> 8 * (i % 4) & 0xFF; }

// Under a unit of zero, any finite code will do.
__device__ inline bool are_nearest(const Run<16>& x, const Words<16>& codes, Intervals intervals, double unit, double slack) {
  const double per_unit = 1 / unit;
  bool nearest = true;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const u32 code = code_at(codes, i);
    nearest &= unit == 0 ? intervals.low[code] < intervals.high[code] : intervals.hold(code, x[i] * per_unit, slack);
  }
  return nearest;
}
