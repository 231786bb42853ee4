// forward, request, backward and train.
#include <algorithm>
#include <vector>

#include "bagjit/backward.hpp"
#include "bagjit/forward.hpp"
#include "bagjit/prepared.hpp"
#include "bagjit/train.hpp"
#include "job.hpp"
#include "workload.hpp"

namespace bagjit::cli {
namespace {

using safetensors::Contents;

class BagJob : public Job {
 public:
  explicit BagJob(const Source& source)
      : source_(source),
        settings_(source.settings()),
        workload_(source),
        lookups_(workload_.lookups()) {}

  void redraw() override { workload_.redraw(); }
  [[nodiscard]] std::int64_t lookups() const override { return workload_.lookup_count(); }

 protected:
  void add_table(const Array& table) {
    table_views_.emplace_back(tables_.emplace_back(table).matrix());
  }

  [[nodiscard]] Record describe_with(const Record& own) const {
    Record record = workload_.describe();
    record.insert(record.end(), own.begin(), own.end());
    if (settings_.skip_bad_indices) record.emplace_back("skipped", skipped_);
    return record;
  }

  [[nodiscard]] bool any_fp64(Format input, Format output) const {
    return std::ranges::count(std::array{input, output, lookups_.sample_weights.format},
                              Format::fp64) != 0;
  }

  const Source& source_;
  const Settings& settings_;
  Workload workload_;
  Lookups lookups_;
  std::vector<Array> tables_;
  std::vector<Table> table_views_;
  std::int64_t skipped_ = 0;
};

class ForwardJob : public BagJob {
 public:
  explicit ForwardJob(const Source& source) : BagJob(source) {
    for (const Array& table : workload_.load_tables()) {
      add_table(table.as(settings_.format.value_or(table.format()), source.execution()));
    }
    const Format natural = is_packed(format()) ? Format::fp32 : format();
    output_ = Array(settings_.out_dtype.value_or(natural), workload_.output_shape());
    output_view_ = output_.mutable_matrix();
  }

  void run(const Execution& execution) override {
    skipped_ = forward(table_views_, lookups_, output_view_, {}, execution).skipped;
  }

  Contents compute(const Execution& execution) override {
    run(execution);
    return {.tensors = {{"output", output_.tensor()}}};
  }

  [[nodiscard]] Record describe() const override {
    return describe_with({{"format", name(format())}, {"out_dtype", name(output_.format())}});
  }
  [[nodiscard]] bool has_fp64() const override { return any_fp64(format(), output_.format()); }

 protected:
  [[nodiscard]] Format format() const { return tables_.front().format(); }

  Array output_;
  MutableMatrix output_view_;
};

// Forward on an operation that `compute` prepares, so that no timed run pays for that.
class RequestJob final : public ForwardJob {
 public:
  using ForwardJob::ForwardJob;

  void run(const Execution& /*execution*/) override {
    skipped_ = operation_.value().run(request_, output_view_).skipped;
  }

  Contents compute(const Execution& execution) override {
    const Feature lone{.pooling = lookups_.pooling, .padding_idx = lookups_.padding_idx};
    Signature signature{.output = output_.format(),
                        .index_type = lookups_.indices.type,
                        .skip_bad_indices = lookups_.skip_bad_indices};
    if (lookups_.bags.form != Bags::Form::fixed) signature.bags_type = lookups_.bags.values.type;
    if (lookups_.sample_weights.data != nullptr) {
      signature.sample_weights = lookups_.sample_weights.format;
    }
    operation_.emplace(table_views_,
                       lookups_.features.empty() ? std::span(&lone, 1) : lookups_.features,
                       signature, Execution{.threads = execution.threads, .isa = execution.isa});
    return ForwardJob::compute(execution);
  }

 private:
  Request request_{lookups_.indices, lookups_.bags, lookups_.sample_weights};
  std::optional<PreparedForward> operation_;
};

// A job that starts from the output's gradient.
class GradientJob : public BagJob {
 public:
  explicit GradientJob(const Source& source)
      : BagJob(source),
        grad_output_(source.grad_output(workload_.dtype(), workload_.output_shape())),
        out_dtype_(settings_.out_dtype.value_or(workload_.dtype())),
        batch_{.lookups = lookups_, .grad_output = grad_output_.matrix()} {
    if (settings_.mode != Pooling::max) return;
    pooled_ = Array(workload_.dtype(), workload_.output_shape());
    winner_memory_ = allocate(pooled_.shape(), sizeof(std::int32_t));
    winners_ = std::span(static_cast<std::int32_t*>(winner_memory_.get()), pooled_.vector().size);
    batch_.winners = winners_;
  }

  void redraw() override {
    BagJob::redraw();
    find_winners();
  }

 protected:
  // Max pooling's gradient follows the rows that won in forward.
  void find_winners() {
    if (!pooled_) return;
    forward(table_views_, lookups_, pooled_.mutable_matrix(), {.winners = winners_},
            source_.execution());
  }

  Array grad_output_;
  Format out_dtype_;
  Batch batch_;

 private:
  Array pooled_;
  std::shared_ptr<void> winner_memory_;
  std::span<std::int32_t> winners_;
};

class BackwardJob final : public GradientJob {
 public:
  explicit BackwardJob(const Source& source) : GradientJob(source) {
    if (settings_.mode == Pooling::max) {
      for (const Array& table : workload_.load_tables()) add_table(table);
    }
    for (std::size_t i = 0; i < workload_.tables(); ++i) {
      Shape shape = workload_.table_shape(i);
      const std::int64_t table_rows = shape[0];
      if (settings_.sparse) shape[0] = std::min(table_rows, lookups_.indices.size);
      dense_.push_back(values_.emplace_back(out_dtype_, shape).mutable_matrix());
      if (!settings_.sparse) continue;
      sparse_.push_back({.table_rows = table_rows,
                         .rows = rows_.emplace_back(Integers::zeros({shape[0]})).values,
                         .values = dense_.back()});
    }
  }

  void run(const Execution& execution) override {
    const BackwardOptions options{.scale_grad_by_freq = settings_.scale_grad_by_freq};
    skipped_ = (settings_.sparse ? sparse_backward(sparse_, {&batch_, 1}, options, execution)
                                 : backward(dense_, {&batch_, 1}, options, execution))
                   .skipped;
  }

  Contents compute(const Execution& execution) override {
    find_winners();
    run(execution);
    Contents result;
    for (std::size_t i = 0; i < values_.size(); ++i) {
      auto& values = result.tensors[workload_.tensor_name("grad_weight", i)] = values_[i].tensor();
      if (!settings_.sparse) continue;
      const std::int64_t count = sparse_[i].count;
      values.shape[0] = count;
      values.data = values.data.first(count * dense_[i].stride_bytes);
      result.tensors[workload_.tensor_name("rows", i)] = {
          "I64", {count}, std::as_bytes(sparse_[i].rows.first(count))};
    }
    return result;
  }

  [[nodiscard]] Record describe() const override {
    return describe_with(
        {{"gradient", settings_.sparse ? "sparse" : "dense"}, {"out_dtype", name(out_dtype_)}});
  }
  [[nodiscard]] bool has_fp64() const override {
    return any_fp64(grad_output_.format(), out_dtype_);
  }

 private:
  std::vector<Array> values_;
  std::vector<Integers> rows_;
  std::vector<MutableMatrix> dense_;
  std::vector<SparseGradient> sparse_;
};

class TrainJob final : public GradientJob {
 public:
  explicit TrainJob(const Source& source)
      : GradientJob(source), optimizer_(settings_.optimizer), steps_(workload_.tables()) {
    optimizer_.seed = settings_.seed;
    optimizer_.scale_grad_by_freq = settings_.scale_grad_by_freq;
    // The state is reserved first, so that a workload that is too large fails at once.
    for (std::size_t i = 0; i < workload_.tables(); ++i) {
      const Shape shape = workload_.table_shape(i);
      const StateSize size = state_size(optimizer_.rule, shape[0], shape[1]);
      trained_.push_back({.first_moment = reserve_state(size.first_moment),
                          .second_moment = reserve_state(size.second_moment),
                          .steps = &steps_[i]});
    }
    for (const Array& table : workload_.load_tables()) add_table(table.writable());
    for (std::size_t i = 0; i < tables_.size(); ++i) {
      trained_[i].weight = tables_[i].mutable_matrix();
      // Written now, so that no timed step pays for a page's first touch.
      std::ranges::fill(trained_[i].first_moment, 0.0F);
      std::ranges::fill(trained_[i].second_moment, 0.0F);
    }
  }

  void run(const Execution& execution) override {
    skipped_ = train_step(trained_, {&batch_, 1}, optimizer_, execution).skipped;
  }

  Contents compute(const Execution& execution) override {
    for (std::int64_t step = 0; step < settings_.steps; ++step) {
      find_winners();
      run(execution);
    }
    Contents result;
    for (std::size_t i = 0; i < tables_.size(); ++i) {
      result.tensors[workload_.tensor_name("weight", i)] =
          converted_.emplace_back(tables_[i].as(out_dtype_, execution)).tensor();
    }
    return result;
  }

  [[nodiscard]] Record describe() const override {
    return describe_with({{"optimizer", name(optimizer_.rule)},
                          {"steps", settings_.steps},
                          {"out_dtype", name(out_dtype_)}});
  }

 private:
  std::span<float> reserve_state(std::int64_t size) {
    state_.push_back(allocate({size}, sizeof(float)));
    return {static_cast<float*>(state_.back().get()), static_cast<std::size_t>(size)};
  }

  Optimizer optimizer_;
  std::vector<std::int64_t> steps_;
  std::vector<std::shared_ptr<void>> state_;
  std::vector<TrainedTable> trained_;
  std::vector<Array> converted_;
};

}  // namespace

std::unique_ptr<Job> make_forward(const Source& source) {
  return std::make_unique<ForwardJob>(source);
}

std::unique_ptr<Job> make_request(const Source& source) {
  return std::make_unique<RequestJob>(source);
}

std::unique_ptr<Job> make_backward(const Source& source) {
  return std::make_unique<BackwardJob>(source);
}

std::unique_ptr<Job> make_train(const Source& source) { return std::make_unique<TrainJob>(source); }

}  // namespace bagjit::cli
