// XLA's pool of threads as a team.
#pragma once

#include "threads.h"
#include "xla/ffi/api/ffi.h"

// How many workers of shared scans are computing. Each keeps one core busy.
inline std::atomic<Index> busy_workers{0};

// Returns the caller and its share of the idle cores. To call on the others would only cost time.
inline Team team_of(xla::ffi::ThreadPool& threads) {
  const Index size = divide_up(threads.num_threads(), std::max<Index>(1, busy_workers));
  return {size, [&](auto task) { threads.Schedule(std::move(task)); }};
}
