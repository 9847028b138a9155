// The hooks for compiled host code: the GPU's compute capability, and the machine code that NVRTC hands out.
#include <cstddef>
#include <cstring>
#include <string>

#include "forward.h"

namespace {

constexpr int kMajorAttribute = 75;    // cudaDevAttrComputeCapabilityMajor. The minor one is 0 on both GPUs.
constexpr size_t kMajorOffset = 360;   // of `major` in CUDA 13's cudaDeviceProp
constexpr int kBlackwell = 10;
constexpr int kCompilationError = 6;   // NVRTC_ERROR_COMPILATION

// These bring their own Hopper code, and must go on choosing it.
bool sees_blackwell(const void* caller) {
  for (const char* prefix : {"libtorch", "libc10", "libcaffe2", "libcublas", "libcudnn", "libcufft", "libcurand",
                             "libcusolver", "libcusparse", "libnccl", "libnvshmem", "libbitsandbytes"}) {
    if (lies_in(caller, prefix)) return false;
  }
  return true;
}

}  // namespace

extern "C" {

// Set by the worker. Returns the size of the rewritten cubin and, given a place, copies it there. 0 means that the PTX
// is not Blackwell's, and -1 that it failed.
long (*samebits_lower)(const char* ptx, char* cubin);

int nvrtcGetPTXSize(void* program, size_t* size);
int nvrtcGetPTX(void* program, char* ptx);

static long lower(void* program, char* cubin) {
  NVRTC(nvrtcGetPTXSize);
  NVRTC(nvrtcGetPTX);
  size_t size = 0;
  if (real_nvrtcGetPTXSize(program, &size) || size == 0) return 0;
  std::string ptx(size, '\0');
  real_nvrtcGetPTX(program, ptx.data());
  return samebits_lower(ptx.c_str(), cubin);
}

int nvrtcGetCUBINSize(void* program, size_t* size) {
  NVRTC(nvrtcGetCUBINSize);
  const int status = real_nvrtcGetCUBINSize(program, size);
  if (status || *size == 0) return status;
  const long lowered = lower(program, nullptr);
  if (lowered > 0) *size = lowered;
  return lowered < 0 ? kCompilationError : 0;
}

int nvrtcGetCUBIN(void* program, char* cubin) {
  NVRTC(nvrtcGetCUBIN);
  NVRTC(nvrtcGetCUBINSize);
  size_t size = 0;
  real_nvrtcGetCUBINSize(program, &size);
  const long lowered = size ? lower(program, cubin) : 0;
  if (lowered == 0) return real_nvrtcGetCUBIN(program, cubin);
  return lowered < 0 ? kCompilationError : 0;
}

int cudaDeviceGetAttribute(int* value, int attribute, int device) {
  RUNTIME(cudaDeviceGetAttribute);
  const int status = real_cudaDeviceGetAttribute(value, attribute, device);
  if (!status && attribute == kMajorAttribute && sees_blackwell(__builtin_return_address(0))) *value = kBlackwell;
  return status;
}

int cudaGetDeviceProperties(char* properties, int device) {
  RUNTIME(cudaGetDeviceProperties);
  const int status = real_cudaGetDeviceProperties(properties, device);
  if (!status && sees_blackwell(__builtin_return_address(0))) {
    std::memcpy(properties + kMajorOffset, &kBlackwell, sizeof kBlackwell);
  }
  return status;
}

}  // extern "C"
