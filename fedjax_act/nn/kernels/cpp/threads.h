// Sharing work with XLA's threads, and each thread's scratch memory.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <new>
#include <thread>
#include <vector>

#include "simd.h"

// The threads that work on something together. `Team()` is the calling thread alone.
struct Team {
  Index size = 1;
  std::function<void(std::function<void()>)> schedule;

  // The caller may itself be a thread of the pool, and the others busy. So it takes items too,
  // and waits only for those that another thread has begun.
  void for_each(Index items, const std::function<void(Index)>& work) const {
    if (size < 2 || items < 2) {
      for (Index item = 0; item < items; item++) work(item);
      return;
    }
    struct Progress {
      std::atomic<Index> taken{0}, done{0};
      std::atomic<bool> out_of_memory{false};
    };
    auto progress = std::make_shared<Progress>();  // A late helper outlives this call.
    auto take_items = [progress, items, &work] {
      for (Index item; (item = progress->taken++) < items; progress->done++) {
        try {
          work(item);
        } catch (const std::bad_alloc&) {
          progress->out_of_memory = true;
        }
      }
    };
    for (Index helper = 1; helper < std::min(size, items); helper++) schedule(take_items);
    take_items();
    while (progress->done < items) std::this_thread::yield();
    if (progress->out_of_memory) throw std::bad_alloc();
  }
};

// Floats of any content, for the length of a scope. Each thread keeps a stack of such blocks,
// because fresh memory costs a page fault for every 4 KB.
class Scratch {
 public:
  explicit Scratch(Index floats) {
    Stack& stack = stack_;
    if (stack.depth == stack.blocks.size()) stack.blocks.emplace_back();
    Block& block = stack.blocks[stack.depth];
    Index vectors = divide_up(floats, kLanes);
    if (kChecked || block.vectors < vectors) {
      block = {};
      block = {std::unique_ptr<Vector[]>(new Vector[vectors]), vectors};
      if (kChecked) std::fill_n(block.data.get(), vectors, broadcast(__builtin_nanf("")));
    }
    data_ = reinterpret_cast<float*>(block.data.get());
    stack.depth++;
  }
  Scratch(const Scratch&) = delete;
  ~Scratch() { stack_.depth--; }
  operator float*() const { return data_; }

 private:
#ifdef __SANITIZE_ADDRESS__  // Then a block has its exact size, and what was not written is NaN.
  static constexpr bool kChecked = true;
#else
  static constexpr bool kChecked = false;
#endif
  struct Block {
    std::unique_ptr<Vector[]> data;
    Index vectors;
  };
  struct Stack {
    std::vector<Block> blocks;
    size_t depth;
  };
  static inline thread_local Stack stack_;
  float* data_;
};

// A sum that threads share, such as a kernel's gradient. Its parts follow from the shapes alone
// and are added in order, so the result is the same on any number of threads.
class SumOfParts {
 public:
  SumOfParts(float* total, Index size, Index parts)
      : total_(total), size_(total ? size : 0), parts_(parts), others_((parts - 1) * size_) {}

  float* part(Index number) const { return number ? others_ + (number - 1) * size_ : total_; }

  void add_up(const Team& team) const {
    constexpr Index kPiece = 8192;
    if (parts_ == 1) return;
    team.for_each(divide_up(size_, kPiece), [&](Index piece) {
      Index start = piece * kPiece, end = std::min(size_, start + kPiece);
      for (Index number = 1; number < parts_; number++) {
        const float* other = part(number);
        for (Index i = start; i < end; i += kLanes) {
          add_to(total_ + i, load(other + i, end - i), end - i);
        }
      }
    });
  }

 private:
  float* total_;
  Index size_, parts_;
  Scratch others_;
};
