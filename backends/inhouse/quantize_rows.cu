// Every recipe with blocks of a fixed size whose codes are stored row by row.
// A thread holds RUNS runs of 16 elements, all of one block, and
// LANES threads share that block.
// Macros: DTYPE, ELEMENT, SCHEME, RULE, GIVEN, BLOCK_ROWS, BLOCK_COLUMNS, SWIZZLED, PERMUTED, and FLAT if there is one row.
#include "scales.cuh"

#define NVFP4 0
#define MX 1
#define FP8 2
#define TENSOR 3
#define CODEBOOK 4

constexpr int THREADS = 256;
constexpr int RUNS_ACROSS = BLOCK_COLUMNS / 16;
constexpr int LANES = BLOCK_ROWS * RUNS_ACROSS < THREADS ? BLOCK_ROWS * RUNS_ACROSS : THREADS;
constexpr int RUNS = BLOCK_ROWS * RUNS_ACROSS / LANES;
constexpr int CODE_BYTES = ELEMENT == E2M1 || ELEMENT == MAP4 ? 8 : 16;

// See lookup.py for the table.
struct Lookup {
  const int* __restrict__ middle;
  int shift;
  i64 permutation;

  __device__ u32 code(float u) const {
    int key = __float_as_int(u) ^ (__float_as_int(u) >> 31 & MAGNITUDE);
    u32 rank = u32(__ldg(middle + (key >> shift)) + u32(key)) >> shift;
    return PERMUTED ? u32(permutation >> 4 * rank) & 15 : rank;
  }
};

__device__ inline Words<CODE_BYTES> encode(const float (&u)[16], const Lookup& lookup) {
  Words<CODE_BYTES> codes = {};
  if (SCHEME == CODEBOOK) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (ELEMENT == MAP8) codes.word[i / 4 % (CODE_BYTES / 4)] += lookup.code(u[i]) << 8 * (i % 4);
      else codes.word[i / 8] += lookup.code(u[i]) << 4 * (i % 8 ^ 1);  // The first of two codes is the high nibble.
    }
  } else {
#pragma unroll
    for (int i = 0; i < CODE_BYTES / 4; ++i) codes.word[i] = ELEMENT == E2M1 ? encode8(u + 8 * i) : encode4(u + 4 * i);
  }
  return codes;
}

extern "C" __global__ void __launch_bounds__(THREADS) quantize_rows(
    const Stored* __restrict__ x, u8* __restrict__ codes, void* __restrict__ scales, const float* __restrict__ of_tensor,
    i64 rows, i64 columns, i64 code_columns, i64 blocks_across, i64 scale_columns,
    float target, float numerator, float cap, i64 carry, i64 mask,
    const int* __restrict__ table_middle, i64 shift, i64 permutation) {
  // The amax pass leaves the tensor's end in the L2 cache, so start there.
  const i64 cta = (SCHEME == NVFP4 && !GIVEN) || SCHEME == TENSOR ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const i64 block = cta * (THREADS / LANES) + threadIdx.x / LANES;
  const int lane = threadIdx.x % LANES;
  const i64 block_row = FLAT ? 0 : block / blocks_across, block_column = block - block_row * blocks_across;
  const i64 column = block_column * BLOCK_COLUMNS + lane % RUNS_ACROSS * 16;
  auto row_of = [&](int run) { return block_row * BLOCK_ROWS + lane / RUNS_ACROSS + run * (LANES / RUNS_ACROSS); };

  Run<16> values[RUNS];
#pragma unroll
  for (int run = 0; run < RUNS; ++run)
    values[run].load(x + row_of(run) * columns + column, row_of(run) < rows ? columns - column : 0);
  u32 amax = 0;
#pragma unroll
  for (int run = 0; run < RUNS; ++run) amax = max(amax, values[run].amax());
  amax = SCHEME == TENSOR ? __float_as_uint(*of_tensor) : group_max<LANES>(amax);

  Scale scale;
  if (SCHEME == NVFP4) scale = nvfp4_scale<RULE, LANES, GIVEN>(values[0], amax, *of_tensor, target, numerator);
  else if (SCHEME == MX) scale = mx_scale(amax, int(carry));
  else if (SCHEME == CODEBOOK) scale = codebook_scale(amax);
  else scale = fp8_scale(amax, target, cap, u32(mask));

#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    if (!scale.live) values[run].raw = {};
    const float multiplier = scale.live ? scale.multiplier : 0.0f;
    float u[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) u[i] = values[run][i] * multiplier;
    const i64 code_column = column / (16 / CODE_BYTES);
    store(codes + row_of(run) * code_columns + code_column, encode(u, {table_middle, int(shift), permutation}),
          row_of(run) < rows ? code_columns - code_column : 0);
  }

  if (lane != 0 || row_of(0) >= rows || column >= columns || (SCHEME == TENSOR && block != 0)) return;
  const i64 r = block_row, c = block_column;
  const i64 offset = SWIZZLED ? (r >> 7) * 128 * scale_columns + (c >> 2) * 512 + (r & 31) * 16 + (r >> 5 & 3) * 4 + (c & 3)
                              : r * scale_columns + c;
  if (SCHEME == NVFP4 || SCHEME == MX) static_cast<u8*>(scales)[offset] = u8(scale.stored);
  else static_cast<u32*>(scales)[offset] = scale.stored;
}
