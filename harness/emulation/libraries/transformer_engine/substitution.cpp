// Lets substitution.py step in wherever libtransformer_engine.so names a kernel, encodes a tensor map or compiles.
#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "forward.h"

extern "C" {
// Set by the worker.
const void* (*samebits_substitute)(const char* name, const void* stub);
void* samebits_encode_tensor_map;
int (*samebits_may_recompile)(int asked_version, int own_version);
}

namespace {

constexpr const char* kLibrary = "libtransformer_engine";
constexpr std::string_view kVersionOption = "-DCUDA_VERSION=";

// Host code names a kernel by the address of its stub.
std::mutex registry_mutex;
auto& names = *new std::unordered_map<const void*, const char*>;  // Never destroyed: libraries unload late.

// The kernel to use in a stub's place, or the stub itself.
const void* substitute(const void* stub) {
  const char* name;
  {
    std::lock_guard lock(registry_mutex);
    const auto found = names.find(stub);
    if (found == names.end()) return stub;
    name = found->second;
  }
  return samebits_substitute(name, stub);
}

}  // namespace

extern "C" {

void __cudaRegisterFunction(void** fatbin, const char* stub, char* function, const char* name, int thread_limit,
                            void* thread, void* block, void* block_size, void* grid_size, int* warp_size) {
  RUNTIME(__cudaRegisterFunction);
  {
    std::lock_guard lock(registry_mutex);
    static void** last_fatbin;  // Finding an address's library is slow, and a fatbin's kernels come in a row.
    static bool is_ours;
    if (fatbin != last_fatbin) is_ours = lies_in(stub, kLibrary);
    last_fatbin = fatbin;
    if (is_ours) names[stub] = name;
  }
  real___cudaRegisterFunction(fatbin, stub, function, name, thread_limit, thread, block, block_size, grid_size,
                              warp_size);
}

int __cudaGetKernel(const void** kernel, const void* stub) {
  RUNTIME(__cudaGetKernel);
  const void* other = substitute(stub);
  if (other == stub || other == nullptr) return real___cudaGetKernel(kernel, other);
  *kernel = other;
  return 0;
}

int cudaLaunchKernelExC(const void* config, const void* stub, void** arguments) {
  RUNTIME(cudaLaunchKernelExC);
  return real_cudaLaunchKernelExC(config, substitute(stub), arguments);
}

int cudaFuncSetAttribute(const void* stub, int attribute, int value) {
  RUNTIME(cudaFuncSetAttribute);
  return real_cudaFuncSetAttribute(substitute(stub), attribute, value);
}

int cudaFuncGetAttributes(void* attributes, const void* stub) {
  RUNTIME(cudaFuncGetAttributes);
  return real_cudaFuncGetAttributes(attributes, substitute(stub));
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* stub, int threads, size_t shared,
                                                           unsigned flags) {
  RUNTIME(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags);
  return real_cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, substitute(stub), threads, shared, flags);
}

int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version, unsigned long long flags,
                                     void* result) {
  RUNTIME(cudaGetDriverEntryPointByVersion);
  const int status = real_cudaGetDriverEntryPointByVersion(name, function, version, flags, result);
  if (!status && !std::strcmp(name, "cuTensorMapEncodeTiled") && lies_in(__builtin_return_address(0), kLibrary)) {
    *function = samebits_encode_tensor_map;
  }
  return status;
}

int nvrtcVersion(int* major, int* minor);

// This works around a fault of the library, and is no part of emulation. It tells NVRTC the version of CUDA that built
// the wheel, and its headers then use types that an older NVRTC lacks. The program is first compiled as asked.
int nvrtcCompileProgram(void* program, int count, const char* const* options) {
  NVRTC(nvrtcCompileProgram);
  NVRTC(nvrtcVersion);
  const int status = real_nvrtcCompileProgram(program, count, options);
  if (!status || !lies_in(__builtin_return_address(0), kLibrary)) return status;

  int major, minor;
  real_nvrtcVersion(&major, &minor);
  const int own_version = 1000 * major + 10 * minor;
  for (int index = 0; index < count; ++index) {
    if (std::string_view(options[index]).substr(0, kVersionOption.size()) != kVersionOption) continue;
    const int asked_version = std::atoi(options[index] + kVersionOption.size());
    if (asked_version <= own_version || !samebits_may_recompile(asked_version, own_version)) break;
    const std::string truthful = std::string(kVersionOption) + std::to_string(own_version);
    std::vector<const char*> mended(options, options + count);
    mended[index] = truthful.c_str();
    return real_nvrtcCompileProgram(program, count, mended.data());
  }
  return status;
}

}  // extern "C"
