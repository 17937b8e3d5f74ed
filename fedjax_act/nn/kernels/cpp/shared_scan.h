// A scan whose steps several threads share. scan_workers.py describes who calls what.
#pragma once

#include <pthread.h>

#include <condition_variable>
#include <map>
#include <mutex>
#include <numeric>
#include <optional>
#include <shared_mutex>
#include <string>

#include "xla/ffi/api/ffi.h"
#include "xla_team.h"

namespace shared_scan {

namespace ffi = xla::ffi;

constexpr int32_t kNoStep = -1;

// Hands the steps out, and adds their terms up. Both go from the largest step to the smallest, so
// the sums do not depend on the number of workers, and the last steps fill the gaps between them.
class Scan {
 public:
  // The first `sums` results are sums, and the others have a row for each step.
  Scan(Team team, const int32_t* sizes, Index steps, bool skips_empty,
       std::vector<ffi::AnyBuffer> results, size_t sums)
      : team_(std::move(team)), results_(std::move(results)), sums_(sums), places_(steps) {
    order_.resize(steps);
    std::iota(order_.begin(), order_.end(), 0);
    std::stable_sort(order_.begin(), order_.end(),
                     [&](int a, int b) { return sizes[a] > sizes[b]; });
    for (Index place = 0; place < steps; place++) places_[order_[place]] = place;
    for (size_t i = 0; i < sums_; i++) {
      std::fill_n(bytes_of(results_[i]), results_[i].size_bytes(), 0);
      term_bytes_ += results_[i].size_bytes();
    }
    while (skips_empty && !order_.empty() && sizes[order_.back()] == 0) {
      for (size_t i = sums_; i < results_.size(); i++) {
        std::fill_n(row(i, order_.back()), row_bytes(i), 0);
      }
      order_.pop_back();
    }
  }

  // Has up to `most` threads call `work`, again and again while steps are left to take.
  void run(Index most, void (*work)()) {
    const Index workers = std::min({most, team_.size, count()});
    // A term that is ready before its turn is copied. Each further worker has room for one such
    // copy, or for as many small ones as fit in `kRoom` bytes.
    constexpr Index kRoom = 1 << 24;
    most_open_ = workers + (workers - 1) * std::max<Index>(1, kRoom / (term_bytes_ + 1));
    team_.for_each(workers, [&](Index) {
      while (wait_for_step()) {
        busy_workers++;
        work();
        busy_workers--;
      }
    });
  }

  // Returns a step to compute, or `kNoStep` if none can begin now. It never waits, since XLA's
  // thread is then free to help with the step that holds the others up.
  int32_t take() {
    std::lock_guard lock(mutex_);
    return is_over() || is_full() ? kNoStep : order_[taken_++];
  }

  // Takes a step's terms and rows, which are in the order of the results.
  void hand_in(int32_t step, std::vector<const char*> values) {
    for (size_t i = sums_; i < results_.size(); i++) {
      std::copy_n(values[i], row_bytes(i), row(i, step));
    }
    const Index place = places_[step];
    std::unique_lock lock(mutex_);
    const bool is_due = place == added_;
    lock.unlock();
    if (is_due) {
      for (size_t i = 0; i < sums_; i++) add(results_[i], values[i]);
      lock.lock();
      added_++;
    } else {
      Terms copies;
      for (size_t i = 0; i < sums_; i++) {
        copies.emplace_back(values[i], values[i] + results_[i].size_bytes());
      }
      lock.lock();
      early_[place] = std::move(copies);
    }
    while (auto due = early_.extract(added_)) {
      lock.unlock();
      for (size_t i = 0; i < sums_; i++) add(results_[i], due.mapped()[i].data());
      lock.lock();
      added_++;
    }
    changed_.notify_all();
  }

  void fail(const char* cause) {
    std::lock_guard lock(mutex_);
    if (!failure_) failure_ = cause;
    changed_.notify_all();
  }

  const std::optional<std::string>& failure() const { return failure_; }

 private:
  using Terms = std::vector<std::vector<char>>;

  static char* bytes_of(const ffi::AnyBuffer& array) {
    return static_cast<char*>(array.untyped_data());
  }

  static void add(const ffi::AnyBuffer& sum, const char* term) {
    const Index size = sum.element_count();
    if (sum.element_type() == ffi::F64) {
      double* total = sum.typed_data<double>();
      for (Index i = 0; i < size; i++) total[i] += reinterpret_cast<const double*>(term)[i];
      return;
    }
    float* total = sum.typed_data<float>();
    for (Index i = 0; i < size; i += kLanes) {
      add_to(total + i, load(reinterpret_cast<const float*>(term) + i, size - i), size - i);
    }
  }

  bool wait_for_step() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return is_over() || !is_full(); });
    return !is_over();
  }

  Index count() const { return order_.size(); }
  bool is_over() const { return failure_ || taken_ == count(); }
  bool is_full() const { return taken_ - added_ >= most_open_; }
  size_t row_bytes(size_t i) const { return results_[i].size_bytes() / places_.size(); }
  char* row(size_t i, int32_t step) const { return bytes_of(results_[i]) + step * row_bytes(i); }

  const Team team_;
  const std::vector<ffi::AnyBuffer> results_;
  const size_t sums_;
  std::vector<int32_t> order_;
  std::vector<Index> places_;  // of each step in that order
  Index term_bytes_ = 0;
  Index most_open_ = 0;  // steps that are taken and not yet added

  std::mutex mutex_;
  std::condition_variable changed_;
  Index taken_ = 0, added_ = 0;
  std::map<Index, Terms> early_;  // by their place
  std::optional<std::string> failure_;
};

using StartWorkers = void (*)(Scan*, const char* program, Index length, void** operands);
inline StartWorkers start_workers = nullptr;
inline pthread_t main_thread;  // Python's
inline std::shared_mutex python_is_needed;

inline ffi::Error scan(ffi::ThreadPool threads, ffi::BufferR1<ffi::S32> sizes,
                       ffi::RemainingArgs arguments, ffi::RemainingRets results,
                       std::string_view program, int64_t sums, bool skips_empty) {
  std::shared_lock lock(python_is_needed);
  if (!start_workers)
    return ffi::Error::Internal("fedjax_act is not connected to Python, which may be exiting.");
  std::vector<void*> operands;
  for (size_t i = 0; i < arguments.size(); i++) {
    operands.push_back(arguments.get<ffi::AnyBuffer>(i)->untyped_data());
  }
  std::vector<ffi::AnyBuffer> arrays;
  for (size_t i = 0; i < results.size(); i++) arrays.push_back(**results.get<ffi::AnyBuffer>(i));
  Scan scan(team_of(threads), sizes.typed_data(), sizes.element_count(), skips_empty,
            std::move(arrays), sums);
  auto start = [&] { start_workers(&scan, program.data(), program.size(), operands.data()); };
  if (pthread_equal(pthread_self(), main_thread)) {
    std::thread(start).join();  // Here, a signal's exception would be lost in the callback.
  } else {
    start();
  }
  return scan.failure() ? ffi::Error::Internal(*scan.failure()) : ffi::Error::Success();
}

// Hands in the step that is `done`, unless that is `kNoStep`, and takes the next.
inline ffi::Error next_step(ffi::BufferR1<ffi::U8> address, ffi::BufferR0<ffi::S32> done,
                            ffi::RemainingArgs arguments, ffi::ResultBufferR0<ffi::S32> next) try {
  Scan* scan;
  std::memcpy(&scan, address.typed_data(), sizeof(scan));
  std::vector<const char*> values;
  for (size_t i = 0; i < arguments.size(); i++) {
    values.push_back(static_cast<const char*>(arguments.get<ffi::AnyBuffer>(i)->untyped_data()));
  }
  if (*done.typed_data() != kNoStep) scan->hand_in(*done.typed_data(), std::move(values));
  *next->typed_data() = scan->take();
  return ffi::Error::Success();
} catch (const std::bad_alloc&) {
  return {ffi::ErrorCode::kResourceExhausted, "Out of memory for a client's upload."};
}

}  // namespace shared_scan

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(fedjax_act_scan, shared_scan::scan,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Arg<xla::ffi::BufferR1<xla::ffi::S32>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("program")
                                  .Attr<int64_t>("sums")
                                  .Attr<bool>("skips_empty"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(fedjax_act_next_step, shared_scan::next_step,
                              xla::ffi::Ffi::Bind()
                                  .Arg<xla::ffi::BufferR1<xla::ffi::U8>>()
                                  .Arg<xla::ffi::BufferR0<xla::ffi::S32>>()
                                  .RemainingArgs()
                                  .Ret<xla::ffi::BufferR0<xla::ffi::S32>>());

extern "C" {

// Sets the way into Python, or closes it with null. It waits for the scans that are running.
void fedjax_act_connect(shared_scan::StartWorkers start_workers, pthread_t main_thread) {
  std::unique_lock lock(shared_scan::python_is_needed);
  shared_scan::start_workers = start_workers;
  shared_scan::main_thread = main_thread;
}

void fedjax_act_run(shared_scan::Scan* scan, Index most, void (*work)()) { scan->run(most, work); }

void fedjax_act_fail(shared_scan::Scan* scan, const char* cause) { scan->fail(cause); }
}
#pragma GCC visibility pop
