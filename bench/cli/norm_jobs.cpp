// norm and input-block.
#include <map>
#include <string>
#include <vector>

#include "bagjit/norm.hpp"
#include "job.hpp"
#include "random.hpp"
#include "workload.hpp"

namespace bagjit::cli {
namespace {

// What is generated has BERT's sizes.
constexpr std::int64_t hidden_width = 768;
constexpr std::int64_t sequence_length = 512;
constexpr std::int64_t segments = 2;

// A job that ends in a norm, forward or backward.
class NormedJob : public Job {
 public:
  explicit NormedJob(const Source& source) : source_(source), settings_(source.settings()) {}

  safetensors::Contents compute(const Execution& execution) override {
    run(execution);
    safetensors::Contents result;
    for (const auto& [name, array] : results_) result.tensors[name] = array.tensor();
    return result;
  }

  [[nodiscard]] Record describe() const override {
    return {{"pass", settings_.backward ? "backward" : "forward"},
            {"norm", settings_.norm ? name_in(norm_names, *settings_.norm) : norm_names.back()},
            {"dtype", name(dtype_)},
            {"out_dtype", name(settings_.out_dtype.value_or(dtype_))},
            {"tokens", lookups()},
            {"width", shape_.back()}};
  }

  [[nodiscard]] std::int64_t lookups() const override {
    return settings_.backward ? grad_output_.rows() : output_.rows;
  }

 protected:
  // Prepares the output or its gradient, and the norm, whose tensors' names start with `prefix`.
  void prepare(Format dtype, const Shape& shape, const std::string& prefix) {
    dtype_ = dtype;
    shape_ = shape;
    if (settings_.backward) {
      grad_output_ = source_.grad_output(dtype, shape);
    } else {
      output_ = add_result("output", dtype, shape).mutable_matrix();
    }
    if (!settings_.norm) return;
    norm_ = {.kind = *settings_.norm, .eps = settings_.norm_eps};
    prepare_parameter(prefix + "weight", norm_.weight, norm_gradients_.weight);
    if (source_.has_file() || norm_.kind == NormKind::layer) {
      prepare_parameter(prefix + "bias", norm_.bias, norm_gradients_.bias);
    }
  }

  const Array& add_result(const std::string& name, Format natural, const Shape& shape) {
    return results_[name] = Array(settings_.out_dtype.value_or(natural), shape);
  }

  // First makes sure of room for its gradient, and for the output of `tokens` or that one's.
  [[nodiscard]] Array generate(const std::string& name, std::int64_t rows,
                               std::int64_t tokens = 0) const {
    const Format dtype = settings_.dtype.value_or(default_dtype);
    const std::int64_t width = settings_.width.value_or(hidden_width);
    source_.require_room(
        bytes_of(dtype, rows + (settings_.backward ? tokens : 0), width) +
        bytes_of(settings_.out_dtype.value_or(dtype), settings_.backward ? rows : tokens, width));
    return source_.generate(name, dtype, {rows, width});
  }

  const Source& source_;
  const Settings& settings_;
  Norm norm_;
  NormGradients norm_gradients_;
  MutableMatrix output_;
  Array grad_output_;

 private:
  void prepare_parameter(const std::string& name, Vector& view, MutableVector& gradient) {
    if (source_.has_file() && !source_.has(name)) return;
    const Shape shape{shape_.back()};
    const Array& parameter = parameters_.emplace_back(
        source_.has_file() ? source_.parameters(name) : source_.generate(name, dtype_, shape));
    if (parameter.shape() != shape) {
      source_.fail(name + " has shape " + to_text(parameter.shape()) + ": must be " +
                   to_text(shape) + ", the width");
    }
    view = parameter.vector();
    if (settings_.backward) {
      gradient = add_result("grad_" + name, parameter.format(), shape).mutable_vector();
    }
  }

  Format dtype_ = default_dtype;
  Shape shape_;
  std::vector<Array> parameters_;
  std::map<std::string, Array> results_;
};

class NormJob final : public NormedJob {
 public:
  explicit NormJob(const Source& source)
      : NormedJob(source),
        input_(source.has_file() ? source.parameters("input")
                                 : generate("input", settings_.tokens, settings_.tokens)) {
    source.check_flags("input", input_);
    prepare(input_.format(), input_.shape(), "");
    if (settings_.backward) {
      grad_input_ = add_result("grad_input", input_.format(), input_.shape()).mutable_matrix();
    }
  }

  void run(const Execution& execution) override {
    if (settings_.backward) {
      norm_backward(input_.matrix(), norm_, grad_output_.matrix(), grad_input_, norm_gradients_,
                    execution);
    } else {
      norm_forward(input_.matrix(), norm_, output_, execution);
    }
  }

 private:
  Array input_;
  MutableMatrix grad_input_;
};

// Each token's place in its sequence.
Integers positions(const Shape& shape, std::int64_t length) {
  Integers places = Integers::zeros(shape);
  for (std::int64_t i = 0; i < places.view.size; ++i) places.values[i] = i % length;
  return places;
}

class InputBlockJob final : public NormedJob {
 public:
  explicit InputBlockJob(const Source& source)
      : NormedJob(source), random_(settings_.seed, "indices") {
    if (source.has_file()) {
      read_terms();
    } else {
      generate_terms();
    }
    embeddings_.front().padding_idx = settings_.padding_idx;
    Shape shape = indices_.front().shape;
    shape.push_back(tables_.front().width());
    prepare(tables_.front().format(), shape, "norm_");
    block_.embeddings = embeddings_;
    if (settings_.norm) block_.norm = norm_;
    if (settings_.norm && settings_.backward) grad_sum_ = Array(Format::fp32, shape);
  }

  void run(const Execution& execution) override {
    if (settings_.backward) {
      input_block_backward(
          block_, grad_output_.matrix(),
          {.sum = grad_sum_.mutable_matrix(), .tables = grad_tables_, .norm = norm_gradients_},
          execution);
    } else {
      input_block_forward(block_, output_, execution);
    }
  }

  void redraw() override {
    if (source_.has_file()) return;
    random_.draw_indices(indices_.front().values, tables_.front().rows(), Distribution::uniform);
  }

  [[nodiscard]] Record describe() const override {
    Record record = NormedJob::describe();
    record.emplace_back("rows", tables_.front().rows());
    return record;
  }

 private:
  void add_term(const std::string& name, const Array& table, const Integers& indices) {
    tables_.push_back(table);
    indices_.push_back(indices);
    embeddings_.push_back({.table = table.matrix(), .indices = indices.view});
    if (settings_.backward) {
      grad_tables_.push_back(
          add_result("grad_" + name, table.format(), table.shape()).mutable_matrix());
    }
  }

  void generate_terms() {
    const Shape shape{settings_.tokens};
    source_.require_room(3 * static_cast<double>(settings_.tokens * sizeof(std::int64_t)));
    add_term("weight", generate("weight", settings_.rows.value_or(default_rows), settings_.tokens),
             Integers::zeros(shape));
    add_term("position_weight", generate("position_weight", sequence_length),
             positions(shape, sequence_length));
    add_term("segment_weight", generate("segment_weight", segments), Integers::zeros(shape));
    random_.draw_indices(indices_.back().values, segments, Distribution::uniform);
    redraw();
  }

  void read_terms() {
    const Integers tokens = source_.integers("indices");
    if (source_.has("weight")) {
      add_term("weight", source_.table("weight"), tokens);
      source_.check_flags("weight", tables_.front());
    } else {
      add_term("weight",
               generate("weight", rows_needed(source_, tokens, tokens.view.size), tokens.view.size),
               tokens);
    }
    if (source_.has("position_weight") || source_.has("position_indices")) {
      add_term("position_weight", source_.table("position_weight"),
               source_.has("position_indices") ? source_.integers("position_indices")
                                               : positions(tokens.shape, tokens.shape.back()));
    }
    if (source_.has("segment_weight") || source_.has("segment_indices")) {
      add_term("segment_weight", source_.table("segment_weight"),
               source_.integers("segment_indices"));
    }
  }

  Random random_;
  std::vector<Array> tables_;
  std::vector<Integers> indices_;
  std::vector<Embedding> embeddings_;
  InputBlock block_;
  Array grad_sum_;
  std::vector<MutableMatrix> grad_tables_;
};

}  // namespace

std::unique_ptr<Job> make_norm(const Source& source) { return std::make_unique<NormJob>(source); }

std::unique_ptr<Job> make_input_block(const Source& source) {
  return std::make_unique<InputBlockJob>(source);
}

}  // namespace bagjit::cli
