#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <stdexcept>
#include <vector>

#include "tilefuse/version.h"

namespace tilefuse {

class TILEFUSE_API CacheFullError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The first `tokens` slots of page `from` are to be copied to page `to`, in every layer.
struct PageCopy {
  std::int64_t from, to, tokens;
};

struct CacheUsage {
  std::int64_t pages = 0;
  std::int64_t used_pages = 0;
  std::int64_t shared_pages = 0;  ///< Those of the used that several sequences hold.
  std::int64_t sequences = 0;
  std::int64_t tokens = 0;  ///< A shared token counts for each of its sequences.
};

/// Decides which pages of a paged cache hold which sequence; the pages themselves are the caller's.
/// A call that throws changes nothing. Not thread-safe.
class PageAllocator {
 public:
  /// Never reused, so a freed sequence's is refused.
  using SequenceId = std::int64_t;

  TILEFUSE_API PageAllocator(std::int64_t pages, std::int64_t page_size);
  TILEFUSE_API PageAllocator(PageAllocator&& other) noexcept;
  TILEFUSE_API PageAllocator& operator=(PageAllocator&& other) noexcept;
  TILEFUSE_API ~PageAllocator();

  /// A new, empty sequence.
  TILEFUSE_API SequenceId add();

  /// A new sequence that shares the first `length` tokens of `parent`. It takes no page.
  TILEFUSE_API SequenceId fork(SequenceId parent, std::int64_t length);

  /// Makes room for `counts[i]` more tokens in each of `sequences`, or throws CacheFullError. A
  /// sequence that would write to a shared page gets its own: make the copies before writing.
  [[nodiscard]] TILEFUSE_API std::vector<PageCopy> extend(std::span<const SequenceId> sequences,
                                                          std::span<const std::int64_t> counts);

  /// Keeps only the first `length` tokens.
  TILEFUSE_API void truncate(SequenceId sequence, std::int64_t length);
  TILEFUSE_API void free(SequenceId sequence);

  TILEFUSE_API std::int64_t length(SequenceId sequence) const;
  /// Its row of a block table. Valid until the sequence changes.
  TILEFUSE_API std::span<const std::int32_t> pages(SequenceId sequence) const;
  TILEFUSE_API CacheUsage usage() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tilefuse
