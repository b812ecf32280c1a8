#if __has_include(<dlpack/dlpack.h>)
#include "tilefuse/c_api.h"

#include "core/memory_pool.h"
#include "support.h"

namespace tilefuse::test {
namespace {

class CApi : public testing::Test {
 protected:
  void SetUp() override { ASSERT_EQ(tilefuse_context_create(&context), TILEFUSE_OK); }
  void TearDown() override { tilefuse_context_free(context); }

  DLTensor square(std::vector<float>& values) {
    return {values.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape};
  }

  tilefuse_status multiply() {
    const tilefuse_argument arguments[] = {{"x", &x}, {"weight", &x}, {"out", &out}};
    return tilefuse_call("linear", arguments, 3, context);
  }

  static void expect(tilefuse_status found, tilefuse_status status, const char* part) {
    EXPECT_EQ(found, status);
    EXPECT_NE(std::string(tilefuse_error_message()).find(part), std::string::npos)
        << tilefuse_error_message();
  }

  static constexpr Index kSide = 128;
  std::int64_t shape[2] = {kSide, kSide};
  std::vector<float> ones = std::vector<float>(kSide * kSide, 1);
  std::vector<float> results = std::vector<float>(kSide * kSide, -1);
  DLTensor x = square(ones), out = square(results);
  tilefuse_context* context = nullptr;
};

TEST_F(CApi, RunsOnTheCallersThreads) {
  int most_workers = 0;
  const tilefuse_run_workers backwards = [](void* most, int workers, void (*work)(void*, int),
                                            void* state) {
    *static_cast<int*>(most) = std::max(*static_cast<int*>(most), workers);
    while (workers-- > 0) work(state, workers);
  };
  ASSERT_EQ(tilefuse_context_set_threads(context, 3, backwards, &most_workers), TILEFUSE_OK);
  ASSERT_EQ(multiply(), TILEFUSE_OK);
  EXPECT_EQ(results, std::vector<float>(kSide * kSide, kSide));
  EXPECT_EQ(most_workers, 3);
}

struct Room {
  alignas(kCacheLine) std::byte memory[1 << 21];
  std::size_t limit = sizeof(memory), used = 0, offset = 0;
  int held = 0;
};

TEST_F(CApi, TakesAllScratchFromTheCaller) {
  const auto room = std::make_unique<Room>();
  const auto take = [](void* owner, std::size_t bytes) -> void* {
    Room& from = *static_cast<Room*>(owner);
    if (from.used + bytes > from.limit) return nullptr;
    ++from.held;
    return from.memory + std::exchange(from.used, from.used + bytes) + from.offset;
  };
  const auto give_back = [](void* owner, void*, std::size_t) { --static_cast<Room*>(owner)->held; };
  const tilefuse_run_workers alone = [](void*, int, void (*work)(void*, int), void* state) {
    work(state, 0);
  };
  tilefuse_context_set_threads(context, 1, alone, nullptr);
  ASSERT_EQ(tilefuse_context_set_scratch(context, take, give_back, room.get()), TILEFUSE_OK);
  room->limit = 100;
  expect(multiply(), TILEFUSE_OUT_OF_MEMORY, "memory");
  room->limit = sizeof(room->memory) / 2;
  room->offset = 4;
  expect(multiply(), TILEFUSE_BAD_VALUE, "expected a multiple of 64");
  EXPECT_EQ(results[0], -1);
  room->offset = room->used = 0;
  empty_pool();
  const Index allocations = pool_stats().allocations;
  EXPECT_EQ(multiply(), TILEFUSE_OK);
  EXPECT_EQ(results.back(), kSide);
  EXPECT_GT(room->used, 0);
  EXPECT_EQ(room->held, 0);
  EXPECT_EQ(pool_stats().allocations, allocations);
}

TEST_F(CApi, TakesQuantizedWeightsStridesAndOffsets) {
  tilefuse_weight* weight = nullptr;
  ASSERT_EQ(tilefuse_weight_create(&x, "w4a16", 32, nullptr, &weight), TILEFUSE_OK);
  float numbers[] = {7, 0.5};
  std::int64_t strides[] = {0, 0};
  const DLTensor halves{numbers, {kDLCPU, 0}, 2, x.dtype, shape, strides, sizeof(float)};
  const tilefuse_argument arguments[] = {
      {"x", &halves}, {.name = "weight", .weight = weight}, {"out", &out}};
  EXPECT_EQ(tilefuse_call("linear", arguments, 3, nullptr), TILEFUSE_OK);
  EXPECT_NEAR(results.back(), kSide * 0.5, 0.01);
  tilefuse_weight_free(weight);
  expect(tilefuse_weight_create(&x, "w3", 0, nullptr, &weight), TILEFUSE_BAD_VALUE, "w3");
  EXPECT_EQ(weight, nullptr);
}

TEST_F(CApi, BadInputGetsAStatusAndAMessage) {
  const auto with = [&](const auto& change, tilefuse_status status, const char* part) {
    x = square(ones);
    change();
    expect(multiply(), status, part);
    EXPECT_EQ(results[0], -1);
  };
  std::int64_t huge[] = {Index{1} << 62, Index{1} << 62};
  with([&] { x.data = nullptr; }, TILEFUSE_BAD_VALUE, "null data pointer");
  with([&] { x.shape = nullptr; }, TILEFUSE_BAD_VALUE, "null shape");
  with([&] { x.shape = huge; }, TILEFUSE_BAD_VALUE, "2^40");
  with([&] { x.ndim = -1; }, TILEFUSE_BAD_VALUE, "-1 axes");
  with([&] { x.device.device_type = kDLCUDA; }, TILEFUSE_BAD_VALUE, "not on the CPU");
  with([&] { x.dtype.bits = 8; }, TILEFUSE_BAD_TYPE, "x is float8");
  const tilefuse_argument odd[] = {{}, {.name = "x", .tensor = &x, .text = "too"}};
  expect(tilefuse_call(nullptr, odd, 1, nullptr), TILEFUSE_BAD_VALUE, "op is null");
  expect(tilefuse_call("rope", nullptr, 1, nullptr), TILEFUSE_BAD_VALUE, "arguments is null");
  expect(tilefuse_call("rope", odd, 1, nullptr), TILEFUSE_BAD_VALUE, "name is null");
  expect(tilefuse_call("rope", odd + 1, 1, nullptr), TILEFUSE_BAD_VALUE, "several");
  expect(tilefuse_call("rope", odd, 65, nullptr), TILEFUSE_BAD_VALUE, "at most 64");
  expect(tilefuse_context_set_isa(context, "sse"), TILEFUSE_BAD_VALUE, "'sse'");
  expect(tilefuse_context_set_threads(context, 0, nullptr, nullptr), TILEFUSE_BAD_VALUE,
         "threads is 0");
  expect(tilefuse_load_plugin("missing.so"), TILEFUSE_BAD_VALUE, "cannot load 'missing.so'");
}

TEST_F(CApi, NoExceptionLeavesIt) {
  const tilefuse_run_workers throwing = [](void*, int, void (*)(void*, int), void*) { throw 1; };
  tilefuse_context_set_threads(context, 2, throwing, nullptr);
  expect(multiply(), TILEFUSE_FAILED, "unknown type");
}

TEST_F(CApi, ListsTheOperators) {
  EXPECT_STREQ(tilefuse_operator_name(0), "attention");
  EXPECT_EQ(tilefuse_operator_name(operators().size()), nullptr);
  EXPECT_STREQ(tilefuse_version(), TILEFUSE_VERSION);
}

}  // namespace
}  // namespace tilefuse::test
#endif
