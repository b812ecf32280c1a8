#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tilefuse/version.h"

namespace tilefuse {

/// A time in which a thread worked on a call, in seconds from the call's start.
struct WorkerSpan {
  int worker = 0;
  double start = 0, seconds = 0;
};

struct ProfileRecord {
  const char* op = "";
  double seconds = 0;
  std::int64_t flops = 0;  ///< That the mathematics needs; a multiply-add is two.
  std::int64_t bytes = 0;  ///< Each input and output counted once.
  double start = 0;        ///< On std::chrono::steady_clock.
  /// The multiply-add that it ran on: "float32", "bfloat16", "int8" or "int4".
  const char* unit = "float32";
  std::string plan = {};
  int threads = 1;  ///< That it could have used.
  /// Of the parts that were shared out. In between, only the caller worked.
  std::vector<WorkerSpan> spans = {};
};

/// Records every operator call that its thread makes while it lives. Profiles may nest.
class Profile {
 public:
  TILEFUSE_API Profile();
  TILEFUSE_API ~Profile();
  Profile(const Profile&) = delete;
  Profile& operator=(const Profile&) = delete;

  const std::vector<ProfileRecord>& records() const { return records_; }

 private:
  std::vector<ProfileRecord> records_;
};

}  // namespace tilefuse
