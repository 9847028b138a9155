// From a block's amax to its stored scale and its multiplier, as the reference's default dialect does it.
#pragma once
#include "rounding.cuh"

constexpr float FLOAT32_MAX = 3.4028234664e38f;

// A block that is not `live` gets zero codes: its scale is zero, or NaN because it holds NaN or Inf.
struct Scale {
  u32 stored;
  float multiplier;
  bool live;
};

__device__ inline Scale mx_scale(u32 amax, int carry) {
  int byte = max(int(amax + carry) >> 23, 0);
  bool finite = amax < INF_BITS;
  return {finite ? u32(byte) : 255, __int_as_float((254 - byte) << 23), finite};
}

// `mask` clears the multiplier's mantissa for power-of-two scales.
__device__ inline Scale fp8_scale(u32 amax, float target, float cap, u32 mask) {
  float e = __fdiv_rn(target, __uint_as_float(amax));
  e = amax == 0 ? 1.0f : __uint_as_float(__float_as_uint(__float_as_uint(e) == INF_BITS ? cap : e) & mask);
  bool finite = amax < INF_BITS;
  return {finite ? __float_as_uint(__frcp_rn(e)) : NAN_BITS, e, finite};
}

__device__ inline Scale integer_scale(u32 amax, float target) {
  const float scale = __fdiv_rn(__uint_as_float(amax), target);
  if (scale == 0) return {__float_as_uint(1.0f), 1.0f, true};
  bool finite = amax < INF_BITS;
  return {finite ? __float_as_uint(scale) : NAN_BITS, fminf(__fdiv_rn(target, __uint_as_float(amax)), FLOAT32_MAX), finite};
}

__device__ inline Scale codebook_scale(u32 amax) {
  bool finite = amax < INF_BITS;
  return {finite ? amax : NAN_BITS, __frcp_rn(fmaxf(__uint_as_float(amax), 1e-38f)), finite};
}

#define STATIC 0
#define MSE 1
#define MAE 2
#define ABSMAX 3

struct Nvfp4Scale {
  Rounded<3, -6> scale;
  float multiplier;

  __device__ Nvfp4Scale(float ideal, float decode)
      : scale(ideal, 448.0f), multiplier(fminf(__frcp_rn(scale.value * decode), FLOAT32_MAX)) {}

  // A four-over-six candidate's error, summed as a tree of neighbouring pairs: along the row, then across LANES rows.
  template <int METRIC, int LANES> __device__ float error(const Run<16>& x, float decode) const {
    float terms[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      float q = Rounded<1, 0>(x[i] * multiplier, 6.0f).value;
      float difference = q * scale.value * decode - fabsf(x[i]);
      terms[i] = METRIC == MSE ? difference * difference : fabsf(difference);
    }
    auto join = [](float a, float b) { return METRIC == ABSMAX ? fmaxf(a, b) : a + b; };
#pragma unroll
    for (int step = 1; step < 16; step *= 2)
#pragma unroll
      for (int i = 0; i < 16; i += 2 * step) terms[i] = join(terms[i], terms[i + step]);
#pragma unroll
    for (int step = 1; step < LANES; step *= 2) terms[0] = join(terms[0], __shfl_xor_sync(~0u, terms[0], step));
    return terms[0];
  }
};

// `of_tensor` is the caller's multiplier that encodes if FROM_CALLER, and otherwise the tensor's amax.
template <int METRIC, int LANES, bool FROM_CALLER>
__device__ inline Scale nvfp4_scale(const Run<16>& x, u32 amax, float of_tensor, float target, float numerator) {
  float encode = of_tensor;
  if (!FROM_CALLER) encode = of_tensor == 0 ? 1.0f : fminf(__fdiv_rn(numerator, of_tensor), FLOAT32_MAX);
  float decode = __frcp_rn(encode);
  float ideal = __fdiv_rn(__uint_as_float(amax), target) * encode;
  Nvfp4Scale chosen(ideal, decode);
  if (METRIC != STATIC) {
    Nvfp4Scale four(ideal * 1.5f, decode);
    if (four.error<METRIC, LANES>(x, decode) < chosen.error<METRIC, LANES>(x, decode)) chosen = four;
  }
  bool finite = (FROM_CALLER ? amax : __float_as_uint(of_tensor)) < INF_BITS;
  return {finite ? chosen.scale.code : 0x7F, chosen.multiplier, finite && chosen.scale.code != 0};
}
