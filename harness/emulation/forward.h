// For functions that take the place of the CUDA runtime's or NVRTC's. They need no CUDA header, so a C++ compiler is
// all that it takes to build them.
#pragma once
#include <dlfcn.h>

#include <string_view>

// The real function, from the copy of its library that also serves `neighbour`, a function that is not replaced.
inline void* real_function(const char* name, const char* neighbour, const char* library) {
  Dl_info info;
  if (void* found = dlsym(RTLD_DEFAULT, neighbour); found && dladdr(found, &info)) library = info.dli_fname;
  return dlsym(dlopen(library, RTLD_LAZY), name);
}

#define RUNTIME(name) \
  static auto real_##name = reinterpret_cast<decltype(&name)>(real_function(#name, "cudaGetDevice", "libcudart.so.13"))
#define NVRTC(name) \
  static auto real_##name = reinterpret_cast<decltype(&name)>(real_function(#name, "nvrtcVersion", "libnvrtc.so.13"))

// Whether the file name of the library that holds an address starts with `prefix`.
inline bool lies_in(const void* address, std::string_view prefix) {
  Dl_info info;
  if (!dladdr(address, &info)) return false;
  std::string_view path = info.dli_fname;
  return path.substr(path.rfind('/') + 1, prefix.size()) == prefix;
}
