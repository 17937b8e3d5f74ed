// XLA's pool of threads as a team.
#pragma once

#include "threads.h"
#include "xla/ffi/api/ffi.h"

inline Team team_of(xla::ffi::ThreadPool& threads) {
  return {threads.num_threads(), [&](auto task) { threads.Schedule(std::move(task)); }};
}
