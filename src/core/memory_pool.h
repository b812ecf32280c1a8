// Scratch space and results come from one pool, so that a steady workload stops allocating and,
// what costs more, stops taking page faults on fresh memory.
#pragma once

#include <utility>

#include "core/base.h"

namespace tilefuse {

/// The pool keeps at most this much freed memory; beyond it, the oldest goes back to the system.
inline constexpr Index kMaxPooledBytes = Index{256} << 20;

/// While it lives, the Buffers that its thread makes take their memory from elsewhere.
class BorrowedScratch {
 public:
  struct Source {
    void* (*take)(void* owner, std::size_t bytes) = nullptr;  ///< Null: the pool.
    void (*give_back)(void* owner, void* memory, std::size_t bytes) = nullptr;
    void* owner = nullptr;
  };

  /// `source` outlives those Buffers.
  explicit BorrowedScratch(const Source& source);
  ~BorrowedScratch();
  BorrowedScratch(const BorrowedScratch&) = delete;
  BorrowedScratch& operator=(const BorrowedScratch&) = delete;

 private:
  const Source* outer_;
};

inline constexpr BorrowedScratch::Source kPooledScratch{nullptr, nullptr, nullptr};

/// Memory that is full of NaN, by which checks find a kernel that reads scratch it has not written.
extern const BorrowedScratch::Source kPoisonedScratch;

/// Uninitialised memory aligned to a cache line. Returns to the pool when destroyed.
class Buffer {
 public:
  Buffer() = default;
  /// Throws std::bad_alloc.
  explicit Buffer(Index bytes);
  Buffer(Buffer&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)),
        capacity_(other.capacity_),
        source_(other.source_) {}
  Buffer& operator=(Buffer&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(capacity_, other.capacity_);
    std::swap(source_, other.source_);
    return *this;
  }
  ~Buffer();

  std::byte* data() const { return data_; }
  float* floats() const { return reinterpret_cast<float*>(data_); }

 private:
  std::byte* data_ = nullptr;
  Index capacity_ = 0;
  const BorrowedScratch::Source* source_ = nullptr;
};

struct PoolStats {
  Index allocations = 0;      ///< Requests that the pool could not serve from what it kept.
  Index allocated_bytes = 0;  ///< For those.
  Index pooled_bytes = 0;
};

PoolStats pool_stats();

/// Returns all freed memory to the system.
void empty_pool();

}  // namespace tilefuse
