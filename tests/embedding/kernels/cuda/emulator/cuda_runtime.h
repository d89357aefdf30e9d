// Stands in for CUDA's header of this name, so that a C++ compiler can build the kernels unchanged.
// It has only what they use. emulator.cc runs the threads.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define CUDART_VERSION 0

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorLaunchFailure };
using cudaStream_t = struct EmulatedStream*;

struct dim3 {
  unsigned x;

  constexpr explicit dim3(unsigned x = 0) : x(x) {}
};

// XLA runs the programs of several virtual devices at once.
inline thread_local dim3 threadIdx, blockIdx;

void __syncwarp(uint32_t mask);
float __shfl_xor_sync(uint32_t mask, float value, int distance);
uint32_t __reduce_or_sync(uint32_t mask, uint32_t value);
inline int __ffs(uint32_t bits) { return __builtin_ffs(static_cast<int>(bits)); }
inline int min(int a, int b) { return a < b ? a : b; }

// Runs `thread` as every thread of every block, and returns when all have ended.
cudaError_t RunGrid(unsigned blocks, unsigned block_size, const std::function<void()>& thread);

template <class Job>
cudaError_t cudaLaunchKernel(void (*kernel)(Job), dim3 blocks, dim3 block_size, void** arguments,
                             size_t /*shared_bytes*/, cudaStream_t) {
  return RunGrid(blocks.x, block_size.x, [&] { kernel(*static_cast<Job*>(arguments[0])); });
}

inline cudaError_t cudaMemsetAsync(void* start, int value, size_t bytes, cudaStream_t) {
  std::memset(start, value, bytes);
  return cudaSuccess;
}

inline cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

inline cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

inline const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorLaunchFailure ? "the threads of a warp disagree about a barrier"
                                          : "invalid configuration";
}
