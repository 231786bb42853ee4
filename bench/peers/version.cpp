#include "version.hpp"

#include <memory>
#include <vector>

#include "bagjit/prepared.hpp"
#include "bagjit/train.hpp"

namespace bench::peers {
namespace {

bagjit::MutableMatrix matrix_of(const Rows& rows) {
  return {rows.data, static_cast<bagjit::Format>(rows.format), rows.count, rows.width};
}

// For a Request or Lookups.
template <class Input>
Input input_of(const Arrays& arrays) {
  const std::int64_t count = arrays.offsets.back();
  return {.indices = {arrays.indices, bagjit::IndexType::int32, count},
          .bags = bagjit::Bags::offsets(arrays.offsets),
          .sample_weights = {arrays.weights, bagjit::Format::fp32,
                             arrays.weights == nullptr ? 0 : count}};
}

std::function<void()> forward(std::span<const Rows> tables, std::span<const Arrays> calls,
                              Rows output) {
  std::vector<bagjit::Table> sources;
  std::vector<bagjit::Feature> features;
  for (const Rows& table : tables) {
    features.push_back({.table = std::ssize(sources)});
    sources.emplace_back(bagjit::Matrix(matrix_of(table)));
  }
  const auto view = matrix_of(output);
  bagjit::Signature signature{.output = view.format, .index_type = bagjit::IndexType::int32};
  if (calls.front().weights != nullptr) signature.sample_weights = bagjit::Format::fp32;
  return [operation = bagjit::PreparedForward(sources, features, signature), view,
          calls = std::vector(calls.begin(), calls.end())] {
    for (const Arrays& call : calls) operation.run(input_of<bagjit::Request>(call), view);
  };
}

std::function<void()> train(const RowwiseAdagrad& trained, std::span<const Arrays> calls,
                            Rows gradient) {
  using enum bagjit::Rounding;
  const bagjit::TrainedTable table{
      .weight = matrix_of(trained.table), .second_moment = trained.sums, .steps = trained.steps};
  const bagjit::Optimizer optimizer{.rule = bagjit::Rule::rowwise_adagrad,
                                    .lr = trained.lr,
                                    .rounding = trained.stochastic ? stochastic : nearest};
  return [table, optimizer, view = matrix_of(gradient),
          workspace = std::make_shared<bagjit::Workspace>(),
          calls = std::vector(calls.begin(), calls.end())] {
    for (const Arrays& call : calls) {
      bagjit::train_step(table, {input_of<bagjit::Lookups>(call), view}, optimizer,
                         {.threads = 1, .workspace = workspace.get()});
    }
  };
}

}  // namespace

const Version bagjit_peers_version{forward, train};

}  // namespace bench::peers
