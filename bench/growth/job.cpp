#include "job.hpp"

#include "split_mix.hpp"

namespace bench::growth {
namespace {

constexpr std::int64_t rows = 100;
constexpr std::int64_t width = 8;
constexpr std::int64_t bag_length = 2;
constexpr bagjit::Execution one_thread{.threads = 1};

template <class Value>
std::span<Value> part(std::vector<Value>& values, std::int64_t position, std::int64_t size) {
  return std::span(values).subspan(position * size, size);
}

}  // namespace

Job::Job(const Sizes& sizes, std::uint64_t seed)
    : bags_(sizes.bags * sizes.features * (sizes.batch_for_each_table ? 1 : sizes.tables)),
      lookups_(bags_ * bag_length),
      weights_(sizes.tables * rows * width, 1),
      state_(weights_),
      gradients_(weights_),
      output_(bags_ * width),
      grad_sample_weights_(lookups_),
      steps_(sizes.tables),
      distinct_rows_(sizes.tables * rows) {
  for (std::int64_t table = 0; table < sizes.tables; ++table) {
    add_table(table);
    features_.insert(features_.end(), sizes.features, {.table = table});
  }
  const auto batches = sizes.batch_for_each_table ? sizes.tables : sizes.batches;
  grad_outputs_.assign(batches * bags_ * width, 1);
  offsets_.resize(batches * (bags_ + 1));
  indices_.resize(batches * lookups_);
  Random random(seed);
  for (auto& index : indices_) index = random.below(rows);
  batches_.reserve(batches);
  for (std::int64_t batch = 0; batch < batches; ++batch) add_batch(sizes, batch);
}

void Job::add_table(std::int64_t table) {
  const bagjit::MutableMatrix weight(part(weights_, table, rows * width).data(), rows, width);
  tables_.emplace_back(weight);
  matrices_.emplace_back(weight);
  dense_.emplace_back(part(gradients_, table, rows * width).data(), rows, width);
  sparse_.push_back(
      {.table_rows = rows, .rows = part(distinct_rows_, table, rows), .values = dense_.back()});
  trained_.push_back({.weight = weight,
                      .second_moment = part(state_, table, rows * width),
                      .steps = &steps_[table]});
}

void Job::add_batch(const Sizes& sizes, std::int64_t batch) {
  const auto offsets = part(offsets_, sizes.shared_offsets ? 0 : batch, bags_ + 1);
  for (std::int64_t bag = 0; bag <= bags_; ++bag) offsets[bag] = bag * bag_length;
  const auto features =
      sizes.batch_for_each_table ? part(features_, batch, sizes.features) : std::span(features_);
  batches_.push_back({.lookups = {.indices = part(indices_, batch, lookups_),
                                  .bags = bagjit::Bags::offsets(offsets),
                                  .features = features},
                      .grad_output = {part(grad_outputs_, batch, bags_ * width).data(), sizes.bags,
                                      std::ssize(features) * width}});
}

bagjit::MutableMatrix Job::output() {
  const bagjit::Matrix& like = batches_.front().grad_output;
  return {output_.data(), like.rows, like.width};
}

void Job::forward() {
  bagjit::forward(tables_, batches_.front().lookups, output(), {}, one_thread);
}

void Job::prepare_and_run() {
  const bagjit::Lookups& lookups = batches_.front().lookups;
  bagjit::PreparedForward(tables_, features_, {})
      .run({.indices = lookups.indices, .bags = lookups.bags}, output());
}

void Job::backward() { bagjit::backward(dense_, batches_, {}, one_thread); }

void Job::accumulating_backward() {
  bagjit::backward(dense_, batches_, {.accumulate = true}, one_thread);
}

void Job::sparse_backward() { bagjit::sparse_backward(sparse_, batches_, {}, one_thread); }

void Job::sample_weights_backward() {
  bagjit::sample_weights_backward(matrices_, batches_.front(), grad_sample_weights_, one_thread);
}

void Job::train_step() {
  bagjit::train_step(trained_, batches_, {.rule = bagjit::Rule::adagrad}, one_thread);
}

}  // namespace bench::growth
