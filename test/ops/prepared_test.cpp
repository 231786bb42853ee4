// What a prepared forward accepts when it is made, and of a request.
#include <gtest/gtest.h>

#include "bagjit/bagjit.hpp"
#include "support/examples.hpp"
#include "support/requests.hpp"

namespace bagjit::test {
namespace {

class Prepared : public testing::Test {
 protected:
  [[nodiscard]] Values pooled(const PreparedForward& operation, const Request& given) const {
    operation.run(given, output.matrix());
    return {output.at(0, 0), output.at(0, 4), output.at(1, 0), output.at(1, 4)};
  }
  void check_run_refused(const Signature& signature, const Request& given,
                         const std::vector<std::string>& phrases) const {
    const PreparedForward operation(tables, {}, signature);
    check_refused(invalid, phrases, [&] { operation.run(given, output.matrix()); });
  }

  Array first = uniform_rows(Format::fp32, {1, 2, 4, 8, 16}, 4);
  Array second = uniform_rows(Format::bf16, {32, 64}, 3);
  std::vector<Table> tables{first.matrix(), second.matrix()};
  Array output{Format::fp32, 2, 7};
  Ints indices{0, 1, 4, 1, 0};
  Ints offsets{0, 2, 3, 4, 5};
  Request request{indices, Bags::offsets(offsets)};
  std::array<FeatureInput, 2> inputs{
      {{std::span(indices).first(3), Bags::offsets(std::span(offsets).first(3))},
       {std::span(indices).last(2), Bags::fixed(2, 1)}}};
  Values right{3, 64, 16, 32};
};

TEST_F(Prepared, SumsEachTableByDefaultAndKeepsItsOwnDescription) {
  std::optional<PreparedForward> original(std::in_place, tables, std::vector<Feature>{},
                                          Signature{});
  const PreparedForward copy = *original;
  original.reset();
  std::ranges::fill(tables, Table{});
  EXPECT_EQ(copy.output_width(), 7);
  EXPECT_EQ(pooled(copy, request), right);
  EXPECT_EQ(pooled(copy, {.by_feature = inputs}), right);
  first.floats()[0] = 101;
  EXPECT_EQ(pooled(copy, request)[0], 103);
}

TEST_F(Prepared, RefusesAStrideOfLessThanARow) {
  const std::array<float, 32> values{};
  for (const std::int64_t stride : {0, 8, 31}) {
    const Table table = Matrix(values.data(), 4, 8, stride);
    check_refused(invalid, {text("stride_bytes = ", stride), "32", " bytes"}, [&] {
      PreparedForward({&table, 1}, {}, {});
    });
  }
}

TEST_F(Prepared, RefusesBadSettingsWhenItIsMade) {
  const auto refused = [&](const char* phrase, const std::vector<Feature>& features,
                           const Signature& signature = {}, const Execution& execution = {}) {
    check_refused(invalid, {phrase},
                  [&] { PreparedForward(tables, features, signature, execution); });
  };
  refused("features[1].table = 2", {{0}, {2}});
  refused("features[0].padding_idx = 2", {{.table = 1, .padding_idx = 2}});
  refused("features[1].pooling", {{0}, {1, Pooling::none}});
  refused("features[0].pooling", {{0, Pooling::mean}}, {.sample_weights = Format::fp32});
  refused("signature.output", {}, {.output = Format::int8});
  refused("signature.index_type", {}, {.index_type = static_cast<IndexType>(3)});
  refused("signature.bags_type", {}, {.bags_type = static_cast<IndexType>(3)});
  refused("signature.sample_weights", {}, {.sample_weights = Format::int4});
  refused("threads = -1", {}, {}, {.threads = -1});
  Workspace workspace;
  refused("workspace", {}, {}, {.workspace = &workspace});
  check_refused(invalid, {"tables"}, [] { PreparedForward({}, {}, {}); });
}

TEST_F(Prepared, RefusesARequestThatDiffersFromTheSignature) {
  const std::vector<float> weights(5, 1);
  const Request weighted{indices, request.bags, weights};
  const Signature narrow{.index_type = IndexType::int32, .bags_type = IndexType::int64};
  check_run_refused(narrow, request, {"indices", "int32", "signature"});
  check_run_refused(narrow, {.by_feature = inputs}, {"by_feature[0].indices", "signature"});
  check_run_refused({.bags_type = IndexType::int16}, request, {"offsets", "int16", "signature"});
  check_run_refused({.output = Format::bf16}, request, {"output", "bf16", "signature"});
  check_run_refused({}, weighted, {"sample_weights", "signature"});
  check_run_refused({.sample_weights = Format::fp32}, request, {"sample_weights", "signature"});
  check_run_refused({.sample_weights = Format::fp16}, weighted, {"sample_weights", "fp16"});
  check_run_refused({.winners = true}, request, {"winners"});
  std::vector<std::int32_t> winners(14);
  check_refused(invalid, {"winners", "signature"},
                [&] { PreparedForward(tables, {}, {}).run(request, output.matrix(), {winners}); });
}

TEST_F(Prepared, RefusesFeaturesThatDoNotFitTogether) {
  check_run_refused({}, {.by_feature = std::span(inputs).first(1)}, {"by_feature", "2"});
  check_run_refused({}, {.indices = indices, .by_feature = inputs}, {"by_feature", "indices"});
  inputs[1].bags = Bags::fixed(1, 2);
  check_run_refused({}, {.by_feature = inputs}, {"by_feature[1]", "bags"});
}

TEST_F(Prepared, RefusesAnOutputOfAnotherShapeOrOverAnInput) {
  const PreparedForward operation(tables, {}, {});
  for (const MutableMatrix& bad :
       {MutableMatrix(output.floats().data(), 1, 7), MutableMatrix(first.floats().data(), 2, 7),
        MutableMatrix(indices.data(), Format::fp32, 2, 7)}) {
    const std::array features{Feature{0}, Feature{1}};
    check_same_error(
        [&] {
          forward(tables, {.indices = indices, .bags = request.bags, .features = features}, bad);
        },
        [&] { operation.run(request, bad); });
  }
}

TEST_F(Prepared, TuningRefusesAnEmptyOrABadSample) {
  const PreparedForward operation(tables, {}, {});
  check_refused(invalid, {"sample"}, [&] { static_cast<void>(operation.tuned({})); });
  indices[3] = 2;
  check_refused(ErrorCode::bad_index, {"indices[3] = 2"}, [&] {
    static_cast<void>(operation.tuned({&request, 1}));
  });
}

}  // namespace
}  // namespace bagjit::test
