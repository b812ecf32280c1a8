#include "graph/arena.h"

#include <algorithm>
#include <utility>

namespace tilefuse::graph {
namespace {

/// Past this many at once, a value is given memory of its own, and is compared with no other.
constexpr std::size_t kMaxLive = 1024;

}  // namespace

Arena pack_arena(const std::vector<Lifetime>& values) {
  Arena arena{std::vector<Index>(values.size(), -1)};
  const auto bytes_of = [&](std::size_t i) { return round_up(values[i].bytes, kCacheLine); };
  std::vector<std::vector<std::size_t>> neighbours(values.size());
  std::vector<std::size_t> live;
  std::vector<std::size_t> shared;
  std::vector<std::size_t> apart;
  for (std::size_t i = 0; i < values.size(); ++i) {
    std::erase_if(
        live, [&](std::size_t other) { return values[other].last_step < values[i].first_step; });
    (live.size() < kMaxLive ? shared : apart).push_back(i);
    if (live.size() == kMaxLive) continue;
    Index total = bytes_of(i);
    for (const std::size_t other : live) {
      neighbours[other].push_back(i);
      total += bytes_of(other);
    }
    neighbours[i] = live;
    live.push_back(i);
    arena.largest_live_set = max_of(arena.largest_live_set, total);
  }

  std::ranges::stable_sort(shared, std::greater(), bytes_of);
  std::vector<Range> taken;
  for (const std::size_t i : shared) {
    taken.clear();
    for (const std::size_t other : neighbours[i]) {
      if (arena.offsets[other] >= 0)
        taken.push_back({arena.offsets[other], arena.offsets[other] + bytes_of(other)});
    }
    std::ranges::sort(taken, {}, &Range::begin);
    Index offset = 0;
    for (const Range& other : taken) {
      if (other.begin >= offset + bytes_of(i)) break;
      offset = max_of(offset, other.end);
    }
    arena.offsets[i] = offset;
    arena.bytes = max_of(arena.bytes, offset + bytes_of(i));
  }
  for (const std::size_t i : apart)
    arena.offsets[i] = std::exchange(arena.bytes, arena.bytes + bytes_of(i));
  return arena;
}

}  // namespace tilefuse::graph
