// Runs CUDA kernels on a CPU, one thread at a time.
//
// A thread runs until it ends or comes to a barrier, which every operation across a warp is. The
// next to run is always the first that can, in the chosen order. So each thread gets as far ahead
// of the others as CUDA allows, and a missing barrier gives a wrong result in one of the two
// orders.
//
// The kernels have no barrier across warps, so each warp runs to its end before the next starts.

#include <ucontext.h>

#include <atomic>
#include <memory>

#include "cuda_runtime.h"
#include "xla/ffi/api/ffi.h"

// XLA has no stream to give to a handler on a CPU.
template <>
struct xla::ffi::CtxDecoding<xla::ffi::PlatformStream<cudaStream_t>> {
  using Type = cudaStream_t;

  static std::optional<Type> Decode(const XLA_FFI_Api*, XLA_FFI_ExecutionContext*,
                                    DiagnosticEngine&) {
    return Type{};
  }
};

// The library's own sources, as one unit, which compiles sooner than three.
#include "ffi.cc"
#include "lookup.cu"
#include "update.cu"

namespace {

constexpr int kLanes = 32;
constexpr size_t kStackBytes = 256 << 10;

std::atomic<bool> is_reversed, skips_syncwarp;
std::atomic<int64_t> launches;

unsigned InOrder(unsigned i, unsigned count) { return is_reversed ? count - 1 - i : i; }

class Warp {
 public:
  // Returns false if some thread was left waiting at a barrier.
  bool Run(unsigned first_thread, const std::function<void()>& thread) {
    first_thread_ = first_thread;
    thread_ = &thread;
    for (Lane& lane : lanes_) lane.state = State::kNew;
    for (int next; (next = NextLane()) >= 0;) {
      Lane& lane = lanes_[next];
      if (lane.state == State::kNew) {
        getcontext(&lane.context);
        lane.context.uc_stack = {lane.stack.get(), 0, kStackBytes};
        lane.context.uc_link = &scheduler_;
        makecontext(&lane.context, [] { Current().RunNewLanes(); }, 0);
      }
      Enter(next);
      swapcontext(&scheduler_, &lane.context);
    }
    for (const Lane& lane : lanes_) {
      if (lane.state != State::kDone) return false;
    }
    return true;
  }

  // Waits until all lanes in `mask` have come with that mask, and returns their values by lane.
  const uint32_t* Exchange(uint32_t mask, uint32_t value) {
    Lane& self = lanes_[current_];
    self.state = State::kWaiting;
    self.mask = mask;
    offered_[current_] = value;
    bool is_complete = mask >> current_ & 1;
    for (int i = 0; i < kLanes && is_complete; ++i) {
      if (mask >> i & 1) is_complete = lanes_[i].state == State::kWaiting && lanes_[i].mask == mask;
    }
    for (int i = 0; i < kLanes && is_complete; ++i) {
      if (!(mask >> i & 1)) continue;
      lanes_[i].state = State::kReady;
      std::memcpy(lanes_[i].received, offered_, sizeof offered_);
    }
    swapcontext(&self.context, &scheduler_);
    return self.received;
  }

  static Warp& Current() {
    thread_local const auto warp = std::make_unique<Warp>();
    return *warp;
  }

 private:
  enum class State { kNew, kReady, kWaiting, kDone };

  struct Lane {
    State state;
    uint32_t mask, received[kLanes];
    ucontext_t context;
    std::unique_ptr<char[]> stack{new char[kStackBytes]};
  };

  int NextLane() const {
    for (int i = 0; i < kLanes; ++i) {
      const State state = lanes_[InOrder(i, kLanes)].state;
      if (state == State::kNew || state == State::kReady) return InOrder(i, kLanes);
    }
    return -1;
  }

  void Enter(int lane) {
    current_ = lane;
    lanes_[lane].state = State::kReady;
    threadIdx.x = first_thread_ + lane;
  }

  // A lane that ends hands its stack to the next if that is new, since a switch costs system calls.
  void RunNewLanes() {
    while (true) {
      (*thread_)();
      lanes_[current_].state = State::kDone;
      const int next = NextLane();
      if (next < 0 || lanes_[next].state != State::kNew) return;
      lanes_[next].stack.swap(lanes_[current_].stack);
      Enter(next);
    }
  }

  Lane lanes_[kLanes];
  uint32_t offered_[kLanes];
  ucontext_t scheduler_;
  const std::function<void()>* thread_;
  unsigned first_thread_;
  int current_;
};

}  // namespace

cudaError_t RunGrid(unsigned blocks, unsigned block_size, const std::function<void()>& thread) {
  const bool is_valid = blocks > 0 && blocks < 1u << 31 && block_size > 0 && block_size <= 1024;
  if (!is_valid || block_size % kLanes != 0) return cudaErrorInvalidConfiguration;
  ++launches;
  const unsigned warps = block_size / kLanes;
  for (unsigned block = 0; block < blocks; ++block) {
    blockIdx.x = InOrder(block, blocks);
    for (unsigned warp = 0; warp < warps; ++warp) {
      if (!Warp::Current().Run(InOrder(warp, warps) * kLanes, thread))
        return cudaErrorLaunchFailure;
    }
  }
  return cudaSuccess;
}

void __syncwarp(uint32_t mask) {
  if (!skips_syncwarp) Warp::Current().Exchange(mask, 0);
}

float __shfl_xor_sync(uint32_t mask, float value, int distance) {
  const uint32_t* values = Warp::Current().Exchange(mask, oarlock::BitCast<uint32_t>(value));
  const unsigned source = threadIdx.x % kLanes ^ distance;
  // CUDA leaves the value of a lane outside the mask undefined.
  return mask >> source & 1 ? oarlock::BitCast<float>(values[source]) : NAN;
}

uint32_t __reduce_or_sync(uint32_t mask, uint32_t value) {
  const uint32_t* values = Warp::Current().Exchange(mask, value);
  for (int i = 0; i < kLanes; ++i) value |= mask >> i & 1 ? values[i] : 0;
  return value;
}

#pragma GCC visibility push(default)

extern "C" void emulator_configure(bool reversed, bool without_syncwarp) {
  is_reversed = reversed;
  skips_syncwarp = without_syncwarp;
}

extern "C" int64_t emulator_launches() { return launches; }

#pragma GCC visibility pop
