// A parallel loop on XLA's own thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <cstdint>
#include <functional>
#include <memory>
#include <new>
#include <thread>

#include "xla/ffi/api/ffi.h"

namespace oarlock {

// Runs body(0) ... body(tasks - 1) on up to `threads` threads, this one included. Returns false
// if a task ran out of memory.
//
// The caller waits only for tasks that a running thread has claimed, never for a queued helper,
// so this cannot deadlock when every pool thread is itself inside a kernel.
inline bool ParallelFor(xla::ffi::ThreadPool& pool, int64_t threads, int64_t tasks,
                        std::function<void(int64_t)> body) {
  struct Shared {
    std::function<void(int64_t)> body;
    int64_t tasks;
    std::fenv_t environment;
    std::atomic<int64_t> claimed{0}, finished{0};
    std::atomic<bool> ok{true};

    void Work() {
      for (int64_t task; (task = claimed++) < tasks; ++finished) {
        try {
          body(task);
        } catch (const std::bad_alloc&) {
          ok = false;
        }
      }
    }
  };
  // A helper may start after this function has returned; it then finds nothing to claim.
  const auto shared = std::make_shared<Shared>();
  shared->body = std::move(body);
  shared->tasks = tasks;
  std::fegetenv(&shared->environment);
  for (int64_t helper = 1; helper < std::min(threads, tasks); ++helper) {
    pool.Schedule([shared] {
      // Subnormals must be treated alike whichever thread takes a task.
      std::fenv_t own;
      std::fegetenv(&own);
      std::fesetenv(&shared->environment);
      shared->Work();
      std::fesetenv(&own);
    });
  }
  shared->Work();
  while (shared->finished < tasks) std::this_thread::yield();
  return shared->ok;
}

}  // namespace oarlock
