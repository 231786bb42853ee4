// A C server's own objects, sequences, counts and exact errors.
#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "bagjit/bagjit.h"

namespace {

struct Server {
  bool refuses = false;
  int objects = 0;
  void* latest = nullptr;
};

// The object is a view of the first attachment.
bagjit_status build_view(void* context, const bagjit_new_version* next, void** object) {
  Server& server = *static_cast<Server*>(context);
  if (server.refuses) return BAGJIT_ERROR_UNSUPPORTED;
  EXPECT_EQ(next->attachment_count, 2);
  const auto& [name, data, size] = next->attachments[0];
  EXPECT_STREQ(name, "mlp");
  server.objects += next->same_attachments != 0 ? 0 : 1;
  *object = next->same_attachments != 0
                ? next->previous
                : new std::string_view(static_cast<const char*>(data), size);
  return BAGJIT_OK;
}

void destroy_view(void* context, void* object) {
  --static_cast<Server*>(context)->objects;
  delete static_cast<std::string_view*>(object);
}

TEST(ServedModel, HandsEachRunItsVersionsObjectAndDestroysEachOnce) {
  const char* const base = BAGJIT_TEST_FIXTURES "/models/ranker.safetensors";
  const char* const delta = BAGJIT_TEST_FIXTURES "/models/ranker_delta.safetensors";
  Server server;
  const bagjit_signature signature{.struct_size = sizeof signature,
                                   .index_type = BAGJIT_INDEX_INT64};
  const bagjit_model_options options{.struct_size = sizeof options,
                                     .build = build_view,
                                     .destroy = destroy_view,
                                     .context = &server};
  bagjit_prepared_model* model = nullptr;
  ASSERT_EQ(bagjit_prepared_model_open_with(base, &signature, &options, &model), BAGJIT_OK);

  const std::vector<std::int64_t> rows{2, 3, 4}, raw{70, -9, 5};
  std::vector<bagjit_feature_input> inputs(3,
                                           {sizeof(bagjit_feature_input),
                                            {raw.data(), BAGJIT_INDEX_INT64, 3},
                                            {.form = BAGJIT_BAGS_FIXED, .count = 1, .length = 3}});
  inputs[0].indices.data = rows.data();
  const bagjit_request request{
      .struct_size = sizeof request, .by_feature = inputs.data(), .feature_count = 3};
  std::vector<float> all(5);
  const bagjit_mutable_matrix output{all.data(), BAGJIT_FORMAT_FP32, 1, 2, BAGJIT_DENSE};
  const bagjit_mutable_matrix sequence{&all[2], BAGJIT_FORMAT_FP32, 3, 1, BAGJIT_DENSE};
  bagjit_report report{sizeof report};
  const auto run = [&] {
    bagjit_model_object* object = nullptr;
    EXPECT_EQ(
        bagjit_prepared_model_run_with(model, &request, &output, &sequence, 1, &object, &report),
        BAGJIT_OK);
    return object;
  };
  bagjit_model_object* const first = run();
  EXPECT_EQ(all, (std::vector<float>{12, 19, 1, 2, 0}));
  EXPECT_EQ(std::pair(report.unknown, report.version),
            std::pair(2L, bagjit_prepared_model_version(model)));

  EXPECT_EQ(bagjit_prepared_model_update(model, base), BAGJIT_OK);
  server.refuses = true;
  EXPECT_EQ(bagjit_prepared_model_update(model, delta), BAGJIT_ERROR_UNSUPPORTED);
  server.refuses = false;
  EXPECT_EQ(bagjit_prepared_model_update(model, delta), BAGJIT_OK);
  EXPECT_EQ(bagjit_prepared_model_update(model, delta), BAGJIT_ERROR_WRONG_BASE);
  EXPECT_EQ(bagjit_last_exact_code(), BAGJIT_ERROR_ALREADY_APPLIED);
  bagjit_model_object* const second = run();

  bagjit_feature_columns columns{sizeof columns};
  EXPECT_EQ(bagjit_prepared_model_feature(model, 1, &columns), BAGJIT_OK);
  EXPECT_EQ(std::tuple(columns.keys, columns.rows, columns.weighted, columns.sequence),
            std::tuple(BAGJIT_KEYS_IDS, 4, 1, 0));
  std::vector<bagjit_feature_counts> counts(3, {sizeof(bagjit_feature_counts)});
  EXPECT_EQ(bagjit_prepared_model_counts(model, counts.data(), 2), BAGJIT_ERROR_INVALID_ARGUMENT);
  EXPECT_EQ(bagjit_prepared_model_counts(model, counts.data(), 3), BAGJIT_OK);
  EXPECT_EQ(std::pair(counts[2].ids, counts[2].unknown), std::pair(6L, 3L));

  bagjit_prepared_model_destroy(model);
  for (const auto& [object, text] : {std::pair{first, "one"}, {second, "two"}}) {
    EXPECT_EQ(*static_cast<std::string_view*>(bagjit_model_object_get(object)), text);
    EXPECT_EQ(server.objects, object == first ? 2 : 1);
    bagjit_model_object_release(object);
  }
  EXPECT_EQ(server.objects, 0);
}

TEST(ServedModel, AnObjectThatOutlivesItsVersionKeepsItsAttachments) {
  const auto build_once = [](void* context, const bagjit_new_version* next, void** object) {
    bagjit_new_version same = *next;
    same.same_attachments = next->previous != nullptr ? 1 : 0;
    const bagjit_status status = build_view(context, &same, object);
    static_cast<Server*>(context)->latest = *object;
    return status;
  };
  Server server;
  const bagjit_signature signature{.struct_size = sizeof signature,
                                   .index_type = BAGJIT_INDEX_INT64};
  const bagjit_model_options options{.struct_size = sizeof options,
                                     .build = build_once,
                                     .destroy = destroy_view,
                                     .context = &server};
  bagjit_prepared_model* model = nullptr;
  ASSERT_EQ(bagjit_prepared_model_open_with(BAGJIT_TEST_FIXTURES "/models/ranker.safetensors",
                                            &signature, &options, &model),
            BAGJIT_OK);
  EXPECT_EQ(
      bagjit_prepared_model_update(model, BAGJIT_TEST_FIXTURES "/models/ranker_delta.safetensors"),
      BAGJIT_OK);
  EXPECT_EQ(*static_cast<std::string_view*>(server.latest), "one");
  bagjit_prepared_model_destroy(model);
  EXPECT_EQ(server.objects, 0);
}

TEST(ServedModel, TakesAMemoryLimitAsksAheadAndCounts) {
  const char* const path = BAGJIT_TEST_FIXTURES "/models/pieces.safetensors";
  const bagjit_signature signature{.struct_size = sizeof signature,
                                   .index_type = BAGJIT_INDEX_INT64};
  bagjit_model_options options{.struct_size = sizeof options, .memory_limit = 100};
  bagjit_prepared_model* model = nullptr;
  EXPECT_EQ(bagjit_prepared_model_open_with(path, &signature, &options, &model),
            BAGJIT_ERROR_OUT_OF_MEMORY);
  options.memory_limit = 80'000;
  ASSERT_EQ(bagjit_prepared_model_open_with(path, &signature, &options, &model), BAGJIT_OK);
  const std::vector<std::int64_t> ids{1003, 1200};
  const bagjit_request request{.struct_size = sizeof request,
                               .indices = {ids.data(), BAGJIT_INDEX_INT64, 2},
                               .bags = {.form = BAGJIT_BAGS_FIXED, .count = 1, .length = 2}};
  std::vector<float> sum(64);
  const bagjit_mutable_matrix output{sum.data(), BAGJIT_FORMAT_FP32, 1, 64, BAGJIT_DENSE};
  EXPECT_EQ(bagjit_prepared_model_prefetch(model, &request), BAGJIT_OK);
  EXPECT_EQ(bagjit_prepared_model_prefetch(model, nullptr), BAGJIT_ERROR_INVALID_ARGUMENT);
  for (int run = 0; run < 3; ++run)
    EXPECT_EQ(bagjit_prepared_model_run(model, &request, &output, nullptr), BAGJIT_OK);
  EXPECT_EQ(sum, std::vector<float>(64, 203));
  bagjit_cache_counts counts{sizeof counts};
  EXPECT_EQ(bagjit_prepared_model_cache_counts(model, &counts), BAGJIT_OK);
  EXPECT_EQ((std::vector{counts.hits, counts.misses, counts.bytes_read}),
            (std::vector<std::int64_t>{4, 2, 2048}));
  bagjit_prepared_model_destroy(model);
}

}  // namespace
