// Rounding to the element formats, to nearest even and saturating. ELEMENT names the format.
#pragma once
#include "memory.cuh"

#define E5M2 4
#define E2M1 5
#define E2M3 6
#define E3M2 7
#define MAP8 8
#define MAP4 9
#define INT8 10

// Adding a large power of two makes the adder do the rounding, and leaves the step count in the low bits.
template <int MANTISSA, int MIN_EXPONENT> struct Rounded {
  u32 code;
  float value;

  __device__ Rounded(float u, float largest) {
    float magnitude = fminf(fabsf(u), largest);
    u32 binade = max(__float_as_uint(magnitude) & INF_BITS, u32(127 + MIN_EXPONENT) << 23);
    u32 magic = binade + ((23 - MANTISSA) << 23);
    float total = magnitude + __uint_as_float(magic);
    code = __float_as_uint(total) - magic + (binade >> (23 - MANTISSA)) - ((127 + MIN_EXPONENT) << MANTISSA);
    value = total - __uint_as_float(magic);
  }
};

// Four codes, a byte each, first lowest.
__device__ inline u32 encode4(const float* u) {
#if ELEMENT == E4M3 || ELEMENT == E5M2
  u16 pair[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (ELEMENT == E4M3) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair[i]) : "f"(u[2 * i + 1]), "f"(u[2 * i]));
    else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair[i]) : "f"(u[2 * i + 1]), "f"(u[2 * i]));
  }
  return pair[0] | u32(pair[1]) << 16;
#elif ELEMENT == INT8
  // Adding 1.5 * 2^23 rounds to a whole number, whose low byte is the code. No dynamic scale needs saturation.
  u32 sums[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] = __float_as_uint(u[i] + 12582912.0f);
  return __byte_perm(__byte_perm(sums[0], sums[1], 0x40), __byte_perm(sums[2], sums[3], 0x40), 0x5410);
#else
  u32 word = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    u32 code = ELEMENT == E2M3 ? Rounded<3, 0>(u[i], 7.5f).code : Rounded<2, -2>(u[i], 28.0f).code;
    word |= (code | (__float_as_uint(u[i]) >> 26 & 32)) << 8 * i;
  }
  return word;
#endif
}

// Eight E2M1 codes, a nibble each, first lowest.
__device__ inline u32 encode8(const float* u) {
  u32 word = 0;
#if __CUDA_ARCH__ >= 1000
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    u32 pair;
    asm("{ .reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, %1, %2; cvt.u32.u8 %0, pair; }"
        : "=r"(pair) : "f"(u[2 * i + 1]), "f"(u[2 * i]));
    word |= pair << 8 * i;
  }
#else
  // The code is min(2a, a + 2, a/2 + 4, 7) rounded to an integer, and each line is rounded once, by adding 2^23.
  // The minimum is taken on the bits, since Hopper has a three-way one for integers.
  constexpr float M = 8388608.0f;
  u32 signs = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float a = fabsf(u[7 - i]);
    const u32 steep = __float_as_uint(__fmaf_rn(a, 2.0f, M)), shallow = __float_as_uint(__fmaf_rn(a, 0.5f, M + 4));
    word = word * 16 + min(min(min(steep, __float_as_uint(a + (M + 2))), shallow), __float_as_uint(M + 7));
    signs = __funnelshift_l(__float_as_uint(u[7 - i]), signs, 4);
  }
  word = (word - __float_as_uint(M) * 0x11111111) | (signs & 0x88888888);
#endif
  return word;
}
