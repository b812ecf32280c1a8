#include "core/memory_pool.h"

#include <malloc.h>
#include <pthread.h>
#include <sys/mman.h>

#include <bit>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <new>
#include <vector>

#include "core/text.h"

#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size)
#define ASAN_UNPOISON_MEMORY_REGION(address, size)
#endif

namespace tilefuse {
namespace {

constexpr Index kHugePage = Index{2} << 20;
constexpr Index kLargestRequest = Index{1} << 46;
constexpr std::size_t kMaxPooledBlocks = 512;  // A training step frees hundreds at once.

/// Eight size classes per doubling: nearby sizes share a block, and at most an eighth is wasted.
Index size_class(Index bytes) {
  const auto step = static_cast<Index>(std::bit_floor(static_cast<std::uint64_t>(bytes)) / 8);
  return round_up(bytes, max_of(step, 4 * kCacheLine));
}

struct Block {
  std::byte* data;
  Index capacity;
};

/// Large blocks are mapped directly, on huge pages where the system grants them.
std::byte* allocate(Index capacity) {
  if (capacity < kHugePage) {
    return static_cast<std::byte*>(std::aligned_alloc(kCacheLine, capacity));
  }
  void* mapping = mmap(nullptr, capacity + kHugePage, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  const auto lead = static_cast<Index>(-reinterpret_cast<std::uintptr_t>(mapping) % kHugePage);
  std::byte* data = static_cast<std::byte*>(mapping) + lead;
  if (lead > 0) munmap(mapping, lead);
  munmap(data + capacity, kHugePage - lead);
#ifdef MADV_HUGEPAGE
  madvise(data, capacity, MADV_HUGEPAGE);
#endif
  return data;
}

void deallocate(Block block) {
  ASAN_UNPOISON_MEMORY_REGION(block.data, block.capacity);
  if (block.capacity < kHugePage) {
    std::free(block.data);
  } else {
    munmap(block.data, block.capacity);
  }
}

class Pool {
 public:
  /// Never destroyed: a tensor may give its memory back while the process exits.
  static Pool& instance() {
    static Pool& pool = *new Pool;
    return pool;
  }

  std::byte* take(Index capacity) {
    const std::lock_guard lock(mutex_);
    // Newest first, as it is the likeliest to be in cache.
    for (auto block = free_.end(); block != free_.begin();) {
      if ((--block)->capacity != capacity) continue;
      std::byte* data = block->data;
      free_.erase(block);
      stats_.pooled_bytes -= capacity;
      return data;
    }
    ++stats_.allocations;
    stats_.allocated_bytes += capacity;
    return nullptr;
  }

  void give(Block block) {
    if (block.capacity > kMaxPooledBytes) return deallocate(block);
    const std::lock_guard lock(mutex_);
    while (free_.size() == kMaxPooledBlocks ||
           stats_.pooled_bytes + block.capacity > kMaxPooledBytes) {
      drop_oldest();
    }
    free_.push_back(block);
    stats_.pooled_bytes += block.capacity;
  }

  void clear() {
    const std::lock_guard lock(mutex_);
    while (!free_.empty()) drop_oldest();
  }

  PoolStats stats() {
    const std::lock_guard lock(mutex_);
    return stats_;
  }

 private:
  Pool() {
    free_.reserve(kMaxPooledBlocks);
    // A child must not inherit the lock from a thread that it does not have.
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  void drop_oldest() {
    stats_.pooled_bytes -= free_.front().capacity;
    deallocate(free_.front());
    free_.erase(free_.begin());
  }

  std::mutex mutex_;
  std::vector<Block> free_;
  PoolStats stats_;
};

thread_local const BorrowedScratch::Source* borrowed = nullptr;

std::byte* borrow(const BorrowedScratch::Source& source, Index bytes) {
  void* const memory = source.take(source.owner, bytes);
  if (memory == nullptr) throw std::bad_alloc();
  if (reinterpret_cast<std::uintptr_t>(memory) % kCacheLine == 0)
    return static_cast<std::byte*>(memory);
  source.give_back(source.owner, memory, bytes);
  fail("scratch", "take gave the address ", memory, "; expected a multiple of 64");
}

}  // namespace

const BorrowedScratch::Source kPoisonedScratch{
    [](void* /*owner*/, std::size_t bytes) {
      void* const memory = std::aligned_alloc(kCacheLine, bytes);
      return memory != nullptr ? std::memset(memory, 0xff, bytes) : nullptr;
    },
    [](void* /*owner*/, void* memory, std::size_t /*bytes*/) { std::free(memory); }};

BorrowedScratch::BorrowedScratch(const Source& source)
    : outer_(std::exchange(borrowed, source.take != nullptr ? &source : nullptr)) {}

BorrowedScratch::~BorrowedScratch() { borrowed = outer_; }

Buffer::Buffer(Index bytes) : source_(borrowed) {
  if (bytes < 0 || bytes > kLargestRequest) throw std::bad_alloc();
  if (source_ != nullptr) {
    capacity_ = round_up(max_of(bytes, 1), kCacheLine);
    data_ = borrow(*source_, capacity_);
    return;
  }
  capacity_ = size_class(max_of(bytes, 1));
  data_ = Pool::instance().take(capacity_);
  if (data_ == nullptr) data_ = allocate(capacity_);
  if (data_ == nullptr) {
    empty_pool();
    data_ = allocate(capacity_);
  }
  if (data_ == nullptr) throw std::bad_alloc();
  ASAN_POISON_MEMORY_REGION(data_, capacity_);
  ASAN_UNPOISON_MEMORY_REGION(data_, bytes);
}

Buffer::~Buffer() {
  if (data_ == nullptr) return;
  if (source_ != nullptr) {
    source_->give_back(source_->owner, data_, capacity_);
    return;
  }
  ASAN_POISON_MEMORY_REGION(data_, capacity_);
  Pool::instance().give({data_, capacity_});
}

PoolStats pool_stats() { return Pool::instance().stats(); }

void empty_pool() {
  Pool::instance().clear();
#ifdef __GLIBC__
  malloc_trim(0);  // It keeps small blocks that were freed in the middle of its heap.
#endif
}

}  // namespace tilefuse
