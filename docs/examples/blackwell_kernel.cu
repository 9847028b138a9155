// MXFP4 with Blackwell's conversion instructions. One thread takes one block of 32 bf16 values.
#include <cuda_bf16.h>
#include <cuda_fp4.h>
#include <cuda_fp8.h>

__global__ void quantize_blocks(const __nv_bfloat16* x, unsigned char* codes, unsigned char* scales, long count) {
  const long block = blockIdx.x * long(blockDim.x) + threadIdx.x;
  if (block >= count) return;
  x += 32 * block;

  float amax = 0;
  for (int i = 0; i < 32; ++i) amax = fmaxf(amax, fabsf(x[i]));
  const unsigned char scale = __nv_cvt_float_to_e8m0(amax / 6, __NV_SATFINITE, cudaRoundPosInf);
  scales[block] = scale;

  for (int i = 0; i < 16; ++i) {
    const float first = ldexpf(x[2 * i], 127 - scale), second = ldexpf(x[2 * i + 1], 127 - scale);
    unsigned pair;
    asm("{ .reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, %1, %2; cvt.u32.u8 %0, pair; }"
        : "=r"(pair)
#ifdef SWAPPED
        : "f"(first), "f"(second));
#else
        : "f"(second), "f"(first));  // The instruction's first operand goes into the high nibble.
#endif
    codes[16 * block + i] = pair;
  }
}

extern "C" int launch(const __nv_bfloat16* x, unsigned char* codes, unsigned char* scales, long count,
                      cudaStream_t stream) {
  quantize_blocks<<<(count + 127) / 128, 128, 0, stream>>>(x, codes, scales, count);
  return cudaGetLastError();
}
