// What only the C API has: struct sizes, null pointers, statuses, handles and callbacks.
#include <gtest/gtest.h>

#include <array>
#include <string>
#include <thread>
#include <vector>

#include "bagjit/bagjit.h"
#include "bagjit/bagjit.hpp"

namespace bagjit {
namespace {

// Each C enumerator, in order, has the value of the C++ one.
template <auto... Cpp, class... C>
constexpr bool same(C... c) {
  return ((static_cast<int>(Cpp) == c) && ...);
}
static_assert(same<ErrorCode::invalid_argument, ErrorCode::bad_index, ErrorCode::too_large,
                   ErrorCode::unrepresentable, ErrorCode::unsupported, ErrorCode::out_of_memory,
                   ErrorCode::internal>(BAGJIT_ERROR_INVALID_ARGUMENT, BAGJIT_ERROR_BAD_INDEX,
                                        BAGJIT_ERROR_TOO_LARGE, BAGJIT_ERROR_UNREPRESENTABLE,
                                        BAGJIT_ERROR_UNSUPPORTED, BAGJIT_ERROR_OUT_OF_MEMORY,
                                        BAGJIT_ERROR_INTERNAL));
static_assert(
    same<Format::fp32, Format::bf16, Format::fp16, Format::fp64, Format::int8, Format::int4,
         Format::int2, Format::int8_tbe, Format::int4_tbe, Format::int2_tbe>(
        BAGJIT_FORMAT_FP32, BAGJIT_FORMAT_BF16, BAGJIT_FORMAT_FP16, BAGJIT_FORMAT_FP64,
        BAGJIT_FORMAT_INT8, BAGJIT_FORMAT_INT4, BAGJIT_FORMAT_INT2, BAGJIT_FORMAT_INT8_TBE,
        BAGJIT_FORMAT_INT4_TBE, BAGJIT_FORMAT_INT2_TBE));
static_assert(same<IndexType::int16, IndexType::int32, IndexType::int64>(BAGJIT_INDEX_INT16,
                                                                         BAGJIT_INDEX_INT32,
                                                                         BAGJIT_INDEX_INT64));
static_assert(same<Bags::Form::offsets, Bags::Form::starts, Bags::Form::lengths, Bags::Form::fixed>(
    BAGJIT_BAGS_OFFSETS, BAGJIT_BAGS_STARTS, BAGJIT_BAGS_LENGTHS, BAGJIT_BAGS_FIXED));
static_assert(same<Pooling::sum, Pooling::mean, Pooling::max, Pooling::none>(
    BAGJIT_POOLING_SUM, BAGJIT_POOLING_MEAN, BAGJIT_POOLING_MAX, BAGJIT_POOLING_NONE));
static_assert(same<Isa::portable, Isa::avx2, Isa::avx512, CacheLevel::l1, CacheLevel::l2>(
    BAGJIT_ISA_PORTABLE, BAGJIT_ISA_AVX2, BAGJIT_ISA_AVX512, BAGJIT_CACHE_LEVEL_L1,
    BAGJIT_CACHE_LEVEL_L2));
static_assert(same<Rule::sgd, Rule::adagrad, Rule::rowwise_adagrad, Rule::adam,
                   Rule::partial_rowwise_adam, Rule::lamb, Rule::partial_rowwise_lamb, Rule::lars>(
    BAGJIT_RULE_SGD, BAGJIT_RULE_ADAGRAD, BAGJIT_RULE_ROWWISE_ADAGRAD, BAGJIT_RULE_ADAM,
    BAGJIT_RULE_PARTIAL_ROWWISE_ADAM, BAGJIT_RULE_LAMB, BAGJIT_RULE_PARTIAL_ROWWISE_LAMB,
    BAGJIT_RULE_LARS));
static_assert(same<Decay::l2, Decay::decoupled, Rounding::stochastic, Rounding::nearest,
                   NormKind::layer, NormKind::rms, dense, state_version>(
    BAGJIT_DECAY_L2, BAGJIT_DECAY_DECOUPLED, BAGJIT_ROUNDING_STOCHASTIC, BAGJIT_ROUNDING_NEAREST,
    BAGJIT_NORM_LAYER, BAGJIT_NORM_RMS, BAGJIT_DENSE, BAGJIT_STATE_VERSION));
static_assert(same<ErrorCode::file_system, ErrorCode::bad_file, ErrorCode::wrong_base>(
    BAGJIT_ERROR_FILE_SYSTEM, BAGJIT_ERROR_BAD_FILE, BAGJIT_ERROR_WRONG_BASE));
static_assert(same<ErrorCode::already_applied, ErrorCode::too_early>(BAGJIT_ERROR_ALREADY_APPLIED,
                                                                     BAGJIT_ERROR_TOO_EARLY));
static_assert(same<KeyKind::rows, KeyKind::hashed, KeyKind::ids>(BAGJIT_KEYS_ROWS,
                                                                 BAGJIT_KEYS_HASHED,
                                                                 BAGJIT_KEYS_IDS));
static_assert(same<Format::fp8_e4m3, Format::fp8_e5m2, Format::fp8_tbe>(BAGJIT_FORMAT_FP8_E4M3,
                                                                        BAGJIT_FORMAT_FP8_E5M2,
                                                                        BAGJIT_FORMAT_FP8_TBE));
static_assert(same<Rule::momentum_sgd, Rule::ftrl, Loading::mapped, Loading::huge_pages>(
    BAGJIT_RULE_MOMENTUM_SGD, BAGJIT_RULE_FTRL, BAGJIT_LOADING_MAPPED, BAGJIT_LOADING_HUGE_PAGES));
static_assert(same<Loading{}, Loading::automatic>(BAGJIT_LOADING_AUTOMATIC, 0));
static_assert(BAGJIT_MAX_WIDTH == max_width && BAGJIT_MAX_ROWS == max_rows &&
              BAGJIT_MAX_LOOKUPS == max_lookups && BAGJIT_MAX_TABLES == max_tables);

testing::AssertionResult failed(bagjit_status status, bagjit_status code, const char* start) {
  if (status == code && std::string(bagjit_last_error()).starts_with(start)) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "status " << status << ": " << bagjit_last_error();
}

testing::AssertionResult invalid(bagjit_status status, const char* start) {
  return failed(status, BAGJIT_ERROR_INVALID_ARGUMENT, start);
}

// A struct as a later release might declare it.
template <class Struct>
struct Grown {
  explicit Grown(const Struct& old) : old(old) { this->old.struct_size = sizeof(Grown); }
  Struct old;
  std::int64_t added = 0;
};

// One bag, of rows 0 and 2 of a table that holds 1, 2, 4, 8 and 16.
class CBoundary : public testing::Test {
 protected:
  bagjit_status pool(const bagjit_execution* execution = nullptr) {
    return bagjit_forward(&table, 1, &lookups, &output, nullptr, execution, nullptr);
  }

  std::array<float, 5> weight{1, 2, 4, 8, 16};
  std::array<std::int64_t, 2> indices{0, 2};
  float sum = 0;
  bagjit_table table{sizeof table, {weight.data(), BAGJIT_FORMAT_FP32, 5, 1, BAGJIT_DENSE}};
  bagjit_lookups lookups{.struct_size = sizeof lookups,
                         .indices = {indices.data(), BAGJIT_INDEX_INT64, 2},
                         .bags = {.form = BAGJIT_BAGS_FIXED, .count = 1, .length = 2}};
  bagjit_mutable_matrix output{&sum, BAGJIT_FORMAT_FP32, 1, 1, BAGJIT_DENSE};
};

TEST_F(CBoundary, NamesAWrongStructSize) {
  for (const std::size_t size : {std::size_t{0}, sizeof(void*), sizeof lookups + 1, SIZE_MAX - 7}) {
    lookups.struct_size = size;
    EXPECT_TRUE(invalid(pool(), "lookups.struct_size = "));
  }
}

TEST_F(CBoundary, TakesTheStructsOfALaterRelease) {
  std::array tables{Grown(table), Grown(table)};
  tables[0].old.weight.rows = 1;
  lookups.table = 1;
  Grown report(bagjit_report{0, -1});
  report.added = 42;
  const auto call = [&] {
    return bagjit_forward(&tables[0].old, 2, &lookups, &output, nullptr, nullptr, &report.old);
  };
  ASSERT_EQ(call(), BAGJIT_OK) << bagjit_last_error();
  EXPECT_EQ(sum, 5);
  EXPECT_EQ(report.old.skipped, 0);
  EXPECT_EQ(report.old.struct_size, sizeof report);
  EXPECT_EQ(report.added, 42);

  tables[1].added = 1;
  EXPECT_TRUE(failed(call(), BAGJIT_ERROR_UNSUPPORTED, "tables[1].struct_size"));
  tables[1].old.struct_size = sizeof table;
  EXPECT_TRUE(invalid(call(), "tables[1].struct_size = 96: must equal"));
}

TEST_F(CBoundary, RefusesABadReportBeforeItTrains) {
  std::int64_t steps = 0;
  const float one = 1;
  const bagjit_batch batch{sizeof batch, &lookups, {&one, BAGJIT_FORMAT_FP32, 1, 1, BAGJIT_DENSE}};
  const bagjit_trained_table trained{
      .struct_size = sizeof trained,
      .weight = {weight.data(), BAGJIT_FORMAT_FP32, 5, 1, BAGJIT_DENSE},
      .steps = &steps};
  const bagjit_optimizer sgd = bagjit_default_optimizer();
  bagjit_report report{};
  EXPECT_TRUE(invalid(bagjit_train_step(&trained, 1, &batch, 1, &sgd, nullptr, &report),
                      "report.struct_size = 0"));
  EXPECT_EQ(weight[0], 1);
  EXPECT_EQ(steps, 0);
}

TEST_F(CBoundary, NamesANullPointer) {
  EXPECT_TRUE(invalid(bagjit_forward(nullptr, 1, &lookups, &output, nullptr, nullptr, nullptr),
                      "tables[0] = NULL"));
  const bagjit_batch batch{sizeof batch};
  EXPECT_TRUE(invalid(bagjit_backward(&output, 1, &batch, 1, nullptr, nullptr, nullptr),
                      "batches[0].lookups = NULL"));
  EXPECT_TRUE(invalid(bagjit_workspace_create(nullptr), "workspace = NULL"));
  EXPECT_TRUE(invalid(bagjit_get_cache_stats(nullptr), "stats = NULL"));
  table.row_map_size = 5;
  EXPECT_TRUE(invalid(pool(), "tables[0].row_map_size = 5"));
}

TEST_F(CBoundary, RefusesACountBeforeItReadsTheArray) {
  const auto call = [&](std::int64_t count) {
    return bagjit_forward(&table, count, &lookups, &output, nullptr, nullptr, nullptr);
  };
  EXPECT_TRUE(invalid(call(-1), "table_count = -1"));
  EXPECT_TRUE(failed(call(max_tables + 1), BAGJIT_ERROR_TOO_LARGE, "table_count = 65537"));
}

TEST_F(CBoundary, RefusesEveryUnknownEnumerator) {
  bagjit_execution execution{.struct_size = sizeof execution, .has_isa = 1, .has_prefetch = 1};
  for (std::int32_t* field :
       {&table.weight.format, &output.format, &lookups.pooling, &lookups.indices.type,
        &lookups.bags.form, &execution.prefetch_level}) {
    const std::int32_t good = *field;
    for (const std::int32_t bad : {-1, 100, 256 + good}) {
      *field = bad;
      EXPECT_EQ(pool(&execution), BAGJIT_ERROR_INVALID_ARGUMENT) << bad << bagjit_last_error();
    }
    *field = good;
  }
  EXPECT_EQ(pool(&execution), BAGJIT_OK);
  execution.isa = 256;
  EXPECT_TRUE(invalid(pool(&execution), "execution.isa = 256"));
  execution.isa = 100;  // as an instruction set of a later release would be
  EXPECT_EQ(pool(&execution), BAGJIT_ERROR_UNSUPPORTED);
  EXPECT_STREQ(bagjit_format_name(BAGJIT_FORMAT_BF16), "bf16");
  EXPECT_STREQ(bagjit_format_name(256), "unknown");
  EXPECT_STREQ(bagjit_isa_name(-1), "unknown");
  EXPECT_STREQ(bagjit_rule_name(100), "unknown");
}

TEST_F(CBoundary, AStrideOfZeroMustBeAskedFor) {
  table.weight.stride_bytes = 0;
  EXPECT_TRUE(invalid(pool(), "tables[0].weight.stride_bytes = 0"));
  table.weight.stride_bytes = BAGJIT_BROADCAST;
  ASSERT_EQ(pool(), BAGJIT_OK) << bagjit_last_error();
  EXPECT_EQ(sum, 2);
}

TEST_F(CBoundary, RowsThatOverlapAreRefused) {
  table.weight.stride_bytes = 1;
  EXPECT_TRUE(invalid(pool(), "table.stride_bytes = 1: must be at least 4"));
}

TEST_F(CBoundary, EachThreadHasItsOwnLastError) {
  indices[1] = 5;
  const bagjit_status status = pool();
  std::thread([] {
    EXPECT_STREQ(bagjit_last_error(), "");
    EXPECT_TRUE(invalid(bagjit_default_isa(nullptr), "isa = NULL"));
  }).join();
  EXPECT_TRUE(failed(status, BAGJIT_ERROR_BAD_INDEX, "indices[1] = 5"));
}

TEST_F(CBoundary, ManyTablesOutgrowTheStack) {
  const std::vector tables(1000, table);
  lookups.table = 999;
  ASSERT_EQ(bagjit_forward(tables.data(), 1000, &lookups, &output, nullptr, nullptr, nullptr),
            BAGJIT_OK);
  EXPECT_EQ(sum, 5);
}

// Enough work to be split into tasks.
class CExecutor : public CBoundary {
 protected:
  static constexpr std::int64_t bags = 200'000;
  CExecutor() {
    lookups.indices = {many.data(), BAGJIT_INDEX_INT16, 2 * bags};
    lookups.bags.count = bags;
    output = {sums.data(), BAGJIT_FORMAT_FP32, bags, 1, BAGJIT_DENSE};
  }

  std::vector<std::int16_t> many = std::vector<std::int16_t>(2 * bags, 3);
  std::vector<float> sums = std::vector<float>(bags);
  std::int64_t tasks = 0;
  bagjit_executor executor{sizeof executor, &tasks, 4,
                           [](void* pool, std::int64_t count, bagjit_task task, void* context) {
                             *static_cast<std::int64_t*>(pool) += count;
                             while (count-- > 0) task(context, count);
                           }};
  bagjit_execution execution{.struct_size = sizeof execution, .executor = &executor};
};

TEST_F(CExecutor, RunsTheTasks) {
  ASSERT_EQ(pool(&execution), BAGJIT_OK) << bagjit_last_error();
  EXPECT_GT(tasks, 1);
  EXPECT_EQ(sums, std::vector<float>(bags, 16));
}

TEST_F(CExecutor, ItsExceptionBecomesAStatus) {
  executor.parallel_for = [](void*, std::int64_t, bagjit_task, void*) { throw 7; };
  EXPECT_TRUE(failed(pool(&execution), BAGJIT_ERROR_INTERNAL, "an exception of unknown type"));
}

TEST_F(CExecutor, AWorkspaceKeepsItsMemory) {
  ASSERT_EQ(bagjit_workspace_create(&execution.workspace), BAGJIT_OK);
  EXPECT_EQ(bagjit_workspace_bytes(execution.workspace), 0U);
  const float one = 1;
  const bagjit_batch batch{
      sizeof batch, &lookups, {&one, BAGJIT_FORMAT_FP32, bags, 1, BAGJIT_BROADCAST}};
  const bagjit_mutable_matrix gradient{weight.data(), BAGJIT_FORMAT_FP32, 5, 1, BAGJIT_DENSE};
  EXPECT_EQ(bagjit_backward(&gradient, 1, &batch, 1, nullptr, &execution, nullptr), BAGJIT_OK);
  EXPECT_EQ(weight[3], 2 * bags);
  EXPECT_GT(bagjit_workspace_bytes(execution.workspace), 0U);
  bagjit_workspace_destroy(execution.workspace);
  bagjit_workspace_destroy(nullptr);
}

TEST_F(CBoundary, ReportsTheProcessAsCppDoes) {
  bagjit_isa isa = -1;
  std::int32_t supported = 0;
  const char* cpu = nullptr;
  ASSERT_EQ(bagjit_default_isa(&isa), BAGJIT_OK);
  ASSERT_EQ(bagjit_supports(isa, &supported), BAGJIT_OK);
  ASSERT_EQ(bagjit_cpu_name(&cpu), BAGJIT_OK);
  EXPECT_STREQ(bagjit_isa_name(isa), name(default_isa()));
  EXPECT_EQ(supported, 1);
  EXPECT_STREQ(cpu, cpu_name());
  EXPECT_STREQ(bagjit_version(), BAGJIT_VERSION);

  const std::int64_t limit = cache_stats().limit;
  ASSERT_EQ(bagjit_set_cache_limit(limit + 1), BAGJIT_OK);
  ASSERT_EQ(pool(), BAGJIT_OK);
  bagjit_cache_stats c{sizeof c};
  ASSERT_EQ(bagjit_get_cache_stats(&c), BAGJIT_OK);
  const CacheStats cpp = cache_stats();
  EXPECT_EQ((std::array{c.hits, c.misses, c.evictions, c.fallbacks, c.kernels, c.bytes, c.limit}),
            (std::array{cpp.hits, cpp.misses, cpp.evictions, cpp.fallbacks, cpp.kernels, cpp.bytes,
                        limit + 1}));
  set_cache_limit(limit);
}

TEST(CApiHandles, OfModelsAndIdMapsRefuseNullAndBadArguments) {
  const auto expect_refused = [](bagjit_status status, const char* start) {
    EXPECT_TRUE(failed(status, BAGJIT_ERROR_INVALID_ARGUMENT, start)) << start;
  };
  const bagjit_signature signature{.struct_size = sizeof signature};
  bagjit_prepared_model* model = nullptr;
  expect_refused(bagjit_prepared_model_open(nullptr, &signature, 0, nullptr, &model), "path");
  expect_refused(bagjit_prepared_model_open("a", nullptr, 0, nullptr, &model), "signature");
  expect_refused(bagjit_prepared_model_open("a", &signature, 3, nullptr, &model), "a: loading");
  expect_refused(bagjit_prepared_model_open("a", &signature, 0, nullptr, nullptr), "model");
  expect_refused(bagjit_prepared_model_update(model, "a"), "model");
  expect_refused(bagjit_prepared_model_feature(model, 0, nullptr), "model");
  EXPECT_EQ(bagjit_prepared_model_feature_count(model), 0);
  bagjit_prepared_model_destroy(model);

  bagjit_id_map* map = nullptr;
  const bagjit_admission admission{sizeof admission, 256};
  const std::int64_t id = 3;
  const bagjit_indices ids{&id, BAGJIT_INDEX_INT64, 1};
  std::int64_t row = 0;
  expect_refused(bagjit_id_map_create(4, &admission, &map), "admission.after");
  expect_refused(bagjit_id_map_load(&id, 1, &map), "the id map's state has a size");
  expect_refused(bagjit_id_map_find(map, &ids, &row, nullptr, nullptr), "map");
  ASSERT_EQ(bagjit_id_map_create(4, nullptr, &map), BAGJIT_OK);
  expect_refused(bagjit_id_map_find(map, &ids, nullptr, nullptr, nullptr),
                 "the size of ids and rows");
  expect_refused(bagjit_id_map_admit(map, &ids, &row, nullptr, nullptr, nullptr, &row), "fresh");
  ASSERT_EQ(bagjit_id_map_find(map, &ids, &row, nullptr, nullptr), BAGJIT_OK);
  EXPECT_EQ(row, BAGJIT_NO_ROW);
  expect_refused(bagjit_id_map_remove(map, &ids, nullptr), "moves");
  expect_refused(bagjit_id_map_usage(map, &row, nullptr, 1, nullptr), "last_steps");
  const bagjit_admission unknown{sizeof unknown, 0, 0, 0, 2};
  bagjit_row_moves moves{sizeof moves};
  expect_refused(bagjit_id_map_resize(map, 4, &unknown, &moves), "admission.eviction");
  bagjit_id_map_destroy(map);
}

TEST(CTableMemory, IsZeroedOrRefused) {
  bagjit_table_memory* memory = nullptr;
  ASSERT_EQ(bagjit_table_memory_create(100, &memory), BAGJIT_OK);
  EXPECT_EQ(bagjit_table_memory_bytes(memory), 100U);
  EXPECT_EQ(static_cast<const char*>(bagjit_table_memory_data(memory))[99], 0);
  bagjit_table_memory_destroy(memory);

  EXPECT_EQ(bagjit_table_memory_create(std::size_t{1} << 60, &memory), BAGJIT_ERROR_OUT_OF_MEMORY);
  EXPECT_EQ(memory, nullptr);
  EXPECT_NE(bagjit_table_memory_create(SIZE_MAX, &memory), BAGJIT_OK);
}

}  // namespace
}  // namespace bagjit
