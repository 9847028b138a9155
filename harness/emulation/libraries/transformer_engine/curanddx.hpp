// The source release leaves this header out. Kernels that round to nearest declare a generator, and some draw from it,
// but none uses the bits. The comparison with the wheel's machine code shows that this stand-in leaves no trace.
#pragma once

namespace transformer_engine::curanddx::detail {

template <int Rounds>
struct philox4x32_native_state {
  template <typename... Arguments>
  __device__ void init(Arguments...) {}
  __device__ uint4 generate4() { return make_uint4(0, 0, 0, 0); }
};

}  // namespace transformer_engine::curanddx::detail
