#include "support/norm_tester.hpp"

#include "model/norms.hpp"
#include "support/check.hpp"

namespace bagjit::test {
namespace {

std::string describe(const NormCase& spec) {
  return text("seed ", spec.seed, ": ", spec.kind == NormKind::layer ? "layer " : "rms ", spec.rows,
              " x ", spec.width, ", ", name(spec.input), " to ", name(spec.output), ", weight ",
              spec.weight ? name(*spec.weight) : "none", ", bias ",
              spec.bias ? name(*spec.bias) : "none", ", ", spec.centre, " within ", spec.spread,
              spec.accumulate ? ", accumulating" : "");
}

// A weight or a bias. Its own values stand in for an existing gradient.
class Parameter {
 public:
  Parameter(const NormCase& spec, std::optional<Format> format, double neutral, Random& random)
      : present_(format.has_value()),
        array_(format.value_or(Format::fp32), random_values(random, 1, spec.width), spec.width,
               {spec.layout.placement}),
        values(present_ ? array_.seal().values()[0] : model::Row(spec.width, neutral)) {}

  [[nodiscard]] Array new_gradient() const { return array_.clone(); }
  [[nodiscard]] MutableVector view() const { return view(array_); }
  [[nodiscard]] MutableVector view(const Array& array) const {
    return present_ ? array.vector() : MutableVector{};
  }
  void check_gradient(const Array& actual, const model::Row& expected, bool accumulate) const {
    if (present_) actual.check_close({accumulate ? model::plus(values, expected) : expected});
  }

 private:
  bool present_;
  Array array_;

 public:
  model::Row values;
};

// What a norm and an input block have in common.
struct Setup {
  explicit Setup(const NormCase& spec)
      : spec(spec),
        random(spec.seed + 3'000'000),
        weight(spec, spec.weight, 1, random),
        bias(spec, spec.bias, 0, random),
        grad_output(spec.output, random_values(random, spec.rows, spec.width), spec.width,
                    spec.layout),
        norm{spec.kind, weight.view(), bias.view(), spec.eps},
        model_norm{spec.kind, weight.values, bias.values, spec.eps} {
    grad_output.seal();
  }

  Array draw_input(std::int64_t rows) {
    model::Grid values = random_values(random, rows, spec.width);
    for (model::Row& row : values) {
      for (model::Bounded& x : row) x = spec.centre + spec.spread * x.value;
    }
    return Array(spec.input, values, spec.width, spec.layout).seal();
  }

  // The output, the input's gradient, and the gradients of the weight and the bias.
  [[nodiscard]] Arrays new_results(Format grad_input) const {
    return {Array(spec.output, spec.rows, spec.width, spec.layout),
            Array(grad_input, spec.rows, spec.width, spec.layout), weight.new_gradient(),
            bias.new_gradient()};
  }

  [[nodiscard]] NormGradients gradients(const Arrays& results) const {
    return {weight.view(results[2]), bias.view(results[3]), spec.accumulate};
  }

  // Returns the model's gradient of the input.
  model::Grid check_results(const Arrays& results, const model::Grid& input) const {
    const model::NormGradients right =
        model::norm_backward(input, model_norm, grad_output.values());
    in_context("the output",
               [&] { results[0].check_close(model::norm_forward(input, model_norm)); });
    in_context("the input's gradient", [&] { results[1].check_close(right.input); });
    in_context("the weight's gradient",
               [&] { weight.check_gradient(results[2], right.weight, spec.accumulate); });
    in_context("the bias's gradient",
               [&] { bias.check_gradient(results[3], right.bias, spec.accumulate); });
    return right.input;
  }

  NormCase spec;
  Random random;
  Parameter weight;
  Parameter bias;
  Array grad_output;
  Norm norm;
  model::Norm model_norm;
};

struct Term {
  Array table;
  std::vector<std::int64_t> indices;
  IndexArray index_array;
  std::optional<std::int64_t> padding_idx;
};

Term draw_term(Setup& setup) {
  Term term{setup.draw_input(setup.random.pick({2, 7, 40})), {}, {}, {}};
  for (std::int64_t r = 0; r < setup.spec.rows; ++r) {
    term.indices.push_back(setup.random.between(0, term.table.rows() - 1));
  }
  term.index_array = {term.indices, setup.random.pick(index_types), setup.spec.layout.placement};
  if (setup.random.chance(0.4)) term.padding_idx = 1;
  return term;
}

model::Grid sum_of(const std::vector<Term>& terms) {
  model::Grid sum;
  for (const Term& term : terms) {
    const model::Grid table = term.table.values();
    sum.resize(term.indices.size());
    for (std::size_t r = 0; r < sum.size(); ++r) {
      const model::Row& row = table[term.indices[r]];
      sum[r] = &term == terms.data() ? row : model::plus(sum[r], row);
    }
  }
  return sum;
}

model::Grid table_gradient(const Term& term, const model::Grid& grad_sum, bool accumulate) {
  model::Grid gradient = model::zeros(term.table.rows(), term.table.width());
  for (std::size_t r = 0; r < grad_sum.size(); ++r) {
    const std::int64_t index = term.indices[r];
    if (index != term.padding_idx) gradient[index] = model::plus(gradient[index], grad_sum[r]);
  }
  const model::Grid existing = term.table.values();
  for (std::size_t r = 0; accumulate && r < gradient.size(); ++r) {
    gradient[r] = model::plus(gradient[r], existing[r]);
  }
  return gradient;
}

void check_block(Setup& setup, const std::vector<Term>& terms, bool normalized,
                 const Executions& executions) {
  std::vector<Embedding> embeddings;
  for (const Term& term : terms) {
    embeddings.push_back({term.table.matrix(), term.index_array.view(), term.padding_idx});
  }
  const InputBlock block{embeddings, normalized ? std::optional(setup.norm) : std::nullopt};
  const Arrays results = same_bits_on(executions, [&](const Execution& execution) {
    Arrays arrays = setup.new_results(Format::fp32);
    std::vector<MutableMatrix> tables;
    for (const Term& term : terms)
      tables.push_back(arrays.emplace_back(term.table.clone()).matrix());
    input_block_forward(block, arrays[0].matrix(), execution);
    input_block_backward(block, setup.grad_output.matrix(),
                         {.sum = arrays[1].matrix(),
                          .tables = tables,
                          .accumulate = setup.spec.accumulate,
                          .norm = normalized ? setup.gradients(arrays) : NormGradients{}},
                         execution);
    return arrays;
  });
  model::Grid grad_sum = setup.grad_output.values();
  if (normalized) {
    grad_sum = setup.check_results(results, sum_of(terms));
  } else {
    in_context("the output", [&] { results[0].check_close(sum_of(terms)); });
    in_context("the sum's gradient", [&] { results[1].check_close(grad_sum); });
  }
  for (std::size_t t = 0; t < terms.size(); ++t) {
    in_context(text("the gradient of table ", t), [&] {
      results[4 + t].check_close(table_gradient(terms[t], grad_sum, setup.spec.accumulate));
    });
  }
}

}  // namespace

NormCase NormCase::random(std::uint64_t seed) {
  Random random(seed);
  const bool large = random.chance(0.08);
  const Format input = random.pick(float_formats);
  return {.seed = seed,
          .kind = random.pick({NormKind::layer, NormKind::rms}),
          .rows = large ? random.between(1200, 2000) : random.between(0, 9),
          .width = large ? random.between(60, 100) : random.width(),
          .input = input,
          .output = random.pick({input, input, random.pick(float_formats)}),
          .weight = random.pick<std::optional<Format>>({std::nullopt, Format::fp32, input}),
          .bias = random.pick<std::optional<Format>>({std::nullopt, Format::fp32, input}),
          .eps = random.pick({1e-5, 1e-5, 0.1}),
          .centre = random.pick({0.0, 0.0, -3.0}),
          .accumulate = random.chance(0.4),
          .layout = Layout::random(random)};
}

void check_norm(const NormCase& spec, const Executions& executions) {
  in_context(describe(spec), [&] {
    Setup setup(spec);
    const Array input = setup.draw_input(spec.rows);
    const Arrays results = same_bits_on(executions, [&](const Execution& execution) {
      Arrays arrays = setup.new_results(spec.input);
      norm_forward(input.matrix(), setup.norm, arrays[0].matrix(), execution);
      norm_backward(input.matrix(), setup.norm, setup.grad_output.matrix(), arrays[1].matrix(),
                    setup.gradients(arrays), execution);
      return arrays;
    });
    setup.check_results(results, input.values());
  });
}

void check_input_block(const NormCase& spec, int embeddings, bool normalized,
                       const Executions& executions) {
  in_context(text(embeddings, normalized ? " normalized" : "", " embeddings, ", describe(spec)),
             [&] {
               Setup setup(spec);
               std::vector<Term> terms(embeddings);
               for (Term& term : terms) term = draw_term(setup);
               check_block(setup, terms, normalized, executions);
             });
}

}  // namespace bagjit::test
