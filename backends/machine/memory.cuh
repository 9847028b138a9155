// Reading input, whose type DTYPE names, and writing codes.
#pragma once

#define BF16 0
#define FP16 1
#define FP32 2
#define E4M3 3

typedef long long i64;
typedef unsigned int u32;
typedef unsigned short u16;
typedef unsigned char u8;

constexpr u32 INF_BITS = 0x7F800000, NAN_BITS = 0x7FC00000, MAGNITUDE = 0x7FFFFFFF;

#if DTYPE == FP32
typedef u32 Stored;
#elif DTYPE == E4M3
typedef u8 Stored;
#else
typedef u16 Stored;
#endif

__device__ inline float half_value(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline float e4m3_value(u32 code) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(code)));
  return half_value(u16(halves));
}

__device__ inline float widen(u32 stored) {
  if (DTYPE == BF16) return __uint_as_float(stored << 16);
  if (DTYPE == FP16) return half_value(u16(stored));
  if (DTYPE == E4M3) return e4m3_value(stored & 0xFF);
  return __uint_as_float(stored);
}

template <int BYTES> struct alignas(BYTES < 16 ? BYTES : 16) Words { u32 word[BYTES / 4]; };

// COUNT neighbouring elements, kept as stored so that they take few registers.
template <int COUNT> struct Run {
  static constexpr int BYTES = COUNT * sizeof(Stored), PER_WORD = 4 / sizeof(Stored), BITS = 8 * sizeof(Stored);
  Words<BYTES> raw;

  // Elements past `available` read as zero.
  __device__ void load(const Stored* __restrict__ source, i64 available) {
    if (available >= COUNT && reinterpret_cast<i64>(source) % alignof(Words<BYTES>) == 0) {
      raw = *reinterpret_cast<const Words<BYTES>*>(source);
      return;
    }
    raw = {};
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      if (i < available) raw.word[i / PER_WORD] |= u32(source[i]) << (i % PER_WORD * BITS);
  }

  __device__ float operator[](int i) const {
    if (DTYPE == BF16 && i % 2) return __uint_as_float(raw.word[i / 2] & 0xFFFF0000);
    return widen(raw.word[i / PER_WORD] >> (i % PER_WORD * BITS));
  }

  // The float32 bits of the largest magnitude. As integers, NaN outranks Inf and Inf every number.
  __device__ u32 amax() const {
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < BYTES / 4; ++i)
      largest = DTYPE == FP32 ? max(largest, raw.word[i] & MAGNITUDE) : __vmaxu2(largest, raw.word[i] & 0x7FFF7FFF);
    return DTYPE == FP32 ? largest : __float_as_uint(widen(max(largest >> 16, largest & 0xFFFF)));
  }
};

// The largest value among each group of LANES neighbouring threads. Every thread of the block must call it.
template <int LANES> __device__ inline u32 group_max(u32 value) {
  if (LANES < 32) {
#pragma unroll
    for (int step = 1; step < LANES; step *= 2) value = max(value, __shfl_xor_sync(~0u, value, step));
    return value;
  }
  value = __reduce_max_sync(~0u, value);
  if constexpr (LANES > 32) {
    __shared__ u32 of_warp[32];
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < LANES / 32; ++warp) value = max(value, of_warp[threadIdx.x / LANES * (LANES / 32) + warp]);
  }
  return value;
}

// Writes the first `available` bytes.
template <int BYTES> __device__ inline void store(u8* __restrict__ target, const Words<BYTES>& codes, i64 available) {
  if (available >= BYTES && reinterpret_cast<i64>(target) % alignof(Words<BYTES>) == 0) {
    *reinterpret_cast<Words<BYTES>*>(target) = codes;
    return;
  }
#pragma unroll
  for (int i = 0; i < BYTES; ++i)
    if (i < available) target[i] = u8(codes.word[i / 4] >> 8 * (i % 4));
}
