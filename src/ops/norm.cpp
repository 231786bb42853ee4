// The norms and the input block. A plain norm is a block of one term that needs no indices.
#include "bagjit/norm.hpp"

#include "batch/bags.hpp"
#include "formulas/formulas.hpp"
#include "ops/backward.hpp"

namespace bagjit {
namespace {

constexpr std::size_t max_embeddings = 3;
constexpr Accepts formats = Accepts::fp32_or_16_bits;

// The parameters' gradients are summed in blocks of rows, whose size depends on nothing but the
// number of rows, and then block after block.
constexpr std::int64_t least_block_rows = 32;
constexpr std::int64_t most_blocks = 256;

class Block {
 public:
  Block(Call& call, const Matrix& input) : call_(call), views_(call.list<Rows>(20)) {
    const Rows rows = checked({"input"}, input, formats);
    in_place_ = rows;
    set_shape(rows.rows, rows.width);
    key_.variant = 1;
    use(norm_formula::input, rows);
  }

  Block(Call& call, std::span<const Embedding> embeddings)
      : call_(call), views_(call.list<Rows>(20)) {
    if (embeddings.empty() || embeddings.size() > max_embeddings) {
      fail(ErrorCode::invalid_argument, "embeddings.size = %zu: must be in [1, %zu]",
           embeddings.size(), max_embeddings);
    }
    for (const Embedding& embedding : embeddings) add_term(embedding);
  }

  void normalize(const Norm& norm) {
    if (norm.kind > NormKind::rms) {
      fail(ErrorCode::invalid_argument, "norm.kind = %d: must be a NormKind",
           static_cast<int>(norm.kind));
    }
    require_not_negative("norm.eps", norm.eps);
    args_.scalars[norm_formula::eps] = static_cast<float>(norm.eps);
    key_.options =
        norm_formula::normalizes | (norm.kind == NormKind::layer ? norm_formula::centers : 0);
    use_parameter(norm_formula::weight, norm_formula::has_weight, {"norm.weight"}, norm.weight);
    use_parameter(norm_formula::bias, norm_formula::has_bias, {"norm.bias"}, norm.bias);
  }

  void forward(const MutableMatrix& output) {
    const Rows out = checked({"output"}, output, formats);
    require_shape(out, rows_, key_.width);
    // A row is read whole before any of it is written, so the input may be the output.
    if (out.bytes() != 0 && out.data == in_place_.data && out.stride == in_place_.stride &&
        out.format == in_place_.format) {
      views_.erase(views_.begin());
    }
    use(norm_formula::output, out);
    require_all_apart(views_);
    if (out.bytes() == 0) return;
    key_.formula = FormulaKind::norm;
    call_.run_rows(*call_.kernel(key_), args_, rows_, bytes_per_row_);
  }

  // Writes the input's gradient. The parameters' gradients wait for `finish_parameters`.
  void backward(const Matrix& grad_output, const Rows& grad_input, const NormGradients& gradients) {
    const Rows grad = checked({"grad_output"}, grad_output, formats);
    require_shape(grad, rows_, key_.width);
    require_shape(grad_input, rows_, key_.width);
    key_.formula = FormulaKind::norm_backward;
    key_.options &= ~norm_formula::has_bias;
    use(norm_formula::grad_output, grad);
    use(norm_formula::output, grad_input);
    const std::int64_t block_rows = std::max(least_block_rows, divide_up(rows_, most_blocks));
    const std::int64_t blocks = divide_up(rows_, block_rows);
    want(0, {"gradients.weight"}, gradients.weight, gradients.accumulate, blocks);
    want(1, {"gradients.bias"}, gradients.bias, gradients.accumulate, blocks);
    require_all_apart(views_);
    if (grad_input.bytes() == 0) return;

    const KernelRef kernel = call_.kernel(key_);
    call_.for_rows(blocks, block_rows * bytes_per_row_, [&](std::int64_t first, std::int64_t last) {
      KernelArgs mine = args_;
      for (std::int64_t block = first; block < last; ++block) {
        mine.first = block * block_rows;
        mine.last = std::min(rows_, mine.first + block_rows);
        for (int which = 0; which < 2; ++which) {
          const Total& total = totals_[which];
          if (!total.kernel) continue;
          float* sums = total.block_sums + block * padded_width();
          std::fill_n(sums, key_.width, 0.0F);
          mine.streams[norm_formula::grad_weight + which] = {sums, 0};
        }
        (*kernel)(mine);
      }
    });
  }

  void check_without_norm(const Matrix& grad_output, const MutableMatrix& sum) {
    require_shape(views_.emplace_back(checked({"grad_output"}, grad_output, formats)), rows_,
                  key_.width);
    if (sum.data != nullptr) also_writes(checked({"gradients.sum"}, sum, formats));
    require_all_apart(views_);
  }

  void finish_parameters() const {
    for (const Total& total : totals_) {
      if (total.kernel) (*total.kernel)(total.args);
    }
  }

  // The tables' gradients must not overlap anything else either.
  void also_writes(const Rows& view) { views_.push_back(view); }

 private:
  // One parameter's gradient, from its blocks' sums.
  struct Total {
    KernelRef kernel;
    KernelArgs args;
    float* block_sums = nullptr;
  };

  void set_shape(std::int64_t rows, std::int64_t width) {
    rows_ = rows;
    key_.width = static_cast<std::int32_t>(width);
  }

  [[nodiscard]] std::int64_t padded_width() const { return divide_up(key_.width, 16) * 16; }

  void use(int stream, const Rows& view) {
    attach(key_, args_, stream, view);
    key_.streams[stream].prefetched = call_.prefetch.streams(view);
    views_.push_back(view);
    bytes_per_row_ += view.row_bytes;
  }

  // The kernel trusts a stream's rows, and another thread could change the caller's.
  const std::uint32_t* checked_copy(const CheckedLookups& lookups, std::int64_t table_rows) {
    const Indices& indices = lookups.given().indices;
    auto* rows = call_.arena.array<std::uint32_t>(indices.size);
    for (std::int64_t i = 0; i < indices.size; ++i) {
      const std::int64_t index = read(indices, i);
      if (index < 0 || index >= table_rows) {
        static_cast<void>(lookups.scan());
        fail_for_changing_input();
      }
      rows[i] = static_cast<std::uint32_t>(index);
    }
    return rows;
  }

  void add_term(const Embedding& embedding) {
    const int term = key_.variant++;
    const Rows table = checked({"embeddings", term, ".table"}, embedding.table, formats);
    const TableShape shape{table.rows, table.width};
    const Lookups given{.indices = embedding.indices,
                        .pooling = Pooling::none,
                        .padding_idx = embedding.padding_idx};
    const CheckedLookups lookups(call_, given, {&shape, 1}, {"embeddings", term});
    const Rows& indices = views_.emplace_back(lookups.arrays()[0]);
    if (term == 0) set_shape(indices.width, table.width);
    require_shape(table, table.rows, key_.width);
    require_size(indices, rows_, "as for the first embedding");
    const std::uint32_t* rows = checked_copy(lookups, table.rows);

    use(norm_formula::input + term, table);
    key_.streams[norm_formula::input + term] = {table.format, Integer::uint32};
    args_.streams[norm_formula::input + term].rows = rows;
    // Rows are wide and slow to finish, so the next one is far enough ahead.
    if (call_.prefetch.for_reads(table, table.bytes()).distance == 0) return;
    key_.stream_prefetch = {1, CacheLevel::l2};
    key_.streams[norm_formula::input + term].prefetched = true;
  }

  void use_parameter(int stream, norm_formula::Option option, const Name& name,
                     const Vector& given) {
    if (given.data == nullptr) return;
    Rows row = checked(name, given, formats);
    require_size(row, key_.width, "the width");
    row.stride = 0;
    use(stream, row);
    key_.options |= option;
  }

  void want(int which, const Name& name, const MutableVector& given, bool accumulate,
            std::int64_t blocks) {
    if (given.data == nullptr) return;
    const Rows& target = views_.emplace_back(checked(name, given, formats));
    require_size(target, key_.width, "the width");
    if (key_.width == 0) return;
    key_.options |= which == 0 ? norm_formula::sums_grad_weight : norm_formula::sums_grad_bias;

    Total& total = totals_[which];
    total.block_sums = call_.arena.array<float>(blocks * padded_width());
    total.args.last = 1;
    total.args.rows = total.args.limit = total.args.length = blocks;
    total.args.source = total.block_sums;
    total.args.stride = padded_width() * 4;
    KernelKey key{.width = key_.width, .gather = {.reduce = Reduce::sum}};
    key.options = accumulate ? pool_formula::adds : 0;
    attach(key, total.args, pool_formula::output, target);
    total.kernel = call_.kernel(key);
  }

  Call& call_;
  List<Rows> views_;
  Rows in_place_;
  KernelKey key_;
  KernelArgs args_;
  std::int64_t rows_ = 0;
  std::int64_t bytes_per_row_ = 0;
  std::array<Total, 2> totals_;  // of the weight and of the bias
};

// Without a norm, the gradient of the sum is the output's own.
void pass_gradient_through(Call& call, const Matrix& grad_output,
                           const InputBlockGradients& gradients) {
  if (gradients.norm.weight.data != nullptr || gradients.norm.bias.data != nullptr) {
    fail(ErrorCode::invalid_argument, "gradients.norm: must be absent for a block without a norm");
  }
  if (gradients.sum.data != nullptr) Block(call, grad_output).forward(gradients.sum);
}

void differentiate_block(Call& call, const InputBlock& input, const Matrix& grad_output,
                         const InputBlockGradients& gradients) {
  Block block(call, input.embeddings);
  const std::size_t tables = gradients.tables.size();
  if (tables != 0 && tables != input.embeddings.size()) {
    fail(ErrorCode::invalid_argument,
         "gradients.tables.size = %zu: must be 0 or %zu, the embeddings", tables,
         input.embeddings.size());
  }
  std::array<Batch, max_embeddings> batches{};
  for (std::int64_t t = 0; t < std::ssize(gradients.tables); ++t) {
    const Embedding& embedding = input.embeddings[t];
    const Rows target = checked({"gradients.tables", t}, gradients.tables[t], Accepts::floats);
    require_shape(target, embedding.table.rows, embedding.table.width);
    block.also_writes(target);
    batches[t] = {{.indices = embedding.indices,
                   .pooling = Pooling::none,
                   .padding_idx = embedding.padding_idx,
                   .table = t},
                  input.norm ? Matrix(gradients.sum) : grad_output};
  }
  if (input.norm) {
    block.normalize(*input.norm);
    block.backward(grad_output, checked({"gradients.sum"}, gradients.sum, formats), gradients.norm);
  } else {
    block.check_without_norm(grad_output, gradients.sum);
    pass_gradient_through(call, grad_output, gradients);
  }
  // This is the last step that can fail, and the first that changes a running gradient.
  dense_backward(call, gradients.tables, {batches.data(), tables},
                 {.accumulate = gradients.accumulate});
  block.finish_parameters();
}

}  // namespace

void norm_forward(const Matrix& input, const Norm& norm, const MutableMatrix& output,
                  const Execution& execution) {
  with_call(execution, [&](Call& call) {
    Block block(call, input);
    block.normalize(norm);
    block.forward(output);
  });
}

void norm_backward(const Matrix& input, const Norm& norm, const Matrix& grad_output,
                   const MutableMatrix& grad_input, const NormGradients& gradients,
                   const Execution& execution) {
  with_call(execution, [&](Call& call) {
    Block block(call, input);
    block.normalize(norm);
    block.backward(grad_output, checked({"grad_input"}, grad_input, formats), gradients);
    block.finish_parameters();
  });
}

void input_block_forward(const InputBlock& block, const MutableMatrix& output,
                         const Execution& execution) {
  with_call(execution, [&](Call& call) {
    Block sum(call, block.embeddings);
    if (block.norm) sum.normalize(*block.norm);
    sum.forward(output);
  });
}

void input_block_backward(const InputBlock& block, const Matrix& grad_output,
                          const InputBlockGradients& gradients, const Execution& execution) {
  with_call(execution,
            [&](Call& call) { differentiate_block(call, block, grad_output, gradients); });
}

}  // namespace bagjit
