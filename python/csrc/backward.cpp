#include "backward.hpp"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <tuple>
#include <utility>

#include "runtime.hpp"

namespace bagjit::python {
namespace {

void require_match(bool holds) {
  if (!holds) refuse("the saved lookups do not match their gradient: were they changed in place?");
}

const void* moved_by(const void* data, std::int64_t bytes) {
  return static_cast<const std::byte*>(data) + bytes;
}

Indices part_of(const Indices& values, std::int64_t first, std::int64_t count) {
  require_match(first >= 0 && count >= 0 && count <= values.size - first);
  const std::int64_t bytes = std::int64_t{2} << static_cast<int>(values.type);
  return {moved_by(values.data, first * bytes), values.type, count};
}

// The start of a tensor's memory, as a matrix that is no view.
Tensor as_matrix(const Tensor& tensor, std::array<std::int64_t, 2> sizes,
                 std::array<std::int64_t, 2> strides) {
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(
      aoti_torch__reinterpret_tensor(tensor.get(), 2, sizes.data(), strides.data(), 0, &handle));
  return Tensor(handle);
}

// Of the first `count` rows and values.
Tensor coalesced(Shape shape, ScalarType type, Tensor rows, Tensor values, std::int64_t count) {
  using torch::stable::detail::from;
  if (count != values.size(0)) {
    rows = as_matrix(rows, {1, count}, {std::max<std::int64_t>(count, 1), 1});
    values = as_matrix(values, {count, shape[1]}, {std::max<std::int64_t>(shape[1], 1), 1});
  }
  std::array stack{from(std::int64_t{1}),
                   from(std::int64_t{1}),
                   from(shape),
                   from(rows),
                   from(values),
                   from(std::optional(type)),
                   from(std::optional(torch::headeronly::Layout::Sparse)),
                   from(std::nullopt),  // the CPU
                   from(std::nullopt),
                   from(std::optional(true))};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::_sparse_coo_tensor_with_dims_and_tensors", "",
                                               stack.data(), TORCH_ABI_VERSION));
  return torch::stable::detail::to<Tensor>(stack[0]);
}

// The rows that a quantized table gives are a float table, whose every row is looked up once.
void packed_weights_backward(const Table& table, Batch batch, const MutableVector& gradient) {
  Lookups& lookups = batch.lookups;
  const bool is_wide = batch.grad_output.format == Format::fp64;
  const Tensor rows = allocate({lookups.indices.size, table.weight.width},
                               is_wide ? ScalarType::Double : ScalarType::Float);
  const MutableMatrix matrix = output_matrix(rows);
  forward(table,
          {.indices = lookups.indices,
           .pooling = Pooling::none,
           .skip_bad_indices = true,  // those past the last bag
           .translated = lookups.translated},
          matrix, {}, execution());
  Integers places(lookups.indices.size);
  for (std::int64_t i = 0; i < std::ssize(places); ++i)
    places[i] = element(lookups.indices, i) == lookups.padding_idx ? padding_row : i;
  lookups.indices = places;
  lookups.padding_idx.reset();
  lookups.translated = true;
  sample_weights_backward(Matrix(matrix), batch, gradient, execution());
}

}  // namespace

Backward::Backward(std::string_view plans, TensorReaders tensors, TensorReaders grads)
    : tensors_(tensors), last_part_of_(tensors.size(), absent) {
  parts_.reserve(tensors.size() / 4 + 1);
  calls_.reserve(std::ranges::count(plans, ';') + 1);  // so that none moves
  std::int64_t next = 0;
  const auto take = [&](std::int64_t count) {
    require_match(count <= std::ssize(tensors) - next);
    return tensors.subspan(std::exchange(next, next + count), count);
  };
  while (!plans.empty()) {
    const std::size_t end = std::min(plans.find(';'), plans.size());
    const Plan& plan = *plans_.emplace_back(plan_of(plans.substr(0, end)));
    plans.remove_prefix(std::min(end + 1, plans.size()));
    const std::int64_t first = next;
    calls_.emplace_back(plan, take(plan.tensors));
    for (const PlanBlock& block : plan.blocks) {
      require_match(!grads.empty());
      TensorReader* const winners = block.has_max ? take(1).data() : nullptr;
      if (TensorReader& grad = grads.front()) {
        add(block, first, grad.matrix("grad_output"),
            winners != nullptr ? winners->int32s("winners") : std::span<const std::int32_t>{});
      }
      grads = grads.subspan(1);
    }
  }
}

// Each feature is a batch of its own, so that a table gets any kind of gradient, or none.
void Backward::add(const PlanBlock& block, std::int64_t first_position, const Matrix& grad,
                   std::span<const std::int32_t> winners) {
  PlanCall& call = calls_.back();
  const bool is_flat = block.inputs.size() < block.features.size();
  const FeatureInput flat = is_flat ? call.input(block, 0) : FeatureInput{};
  require_match(!is_flat || samples_of({&flat, 1}, block.features.size()) == grad.rows);
  const std::int64_t bags = bag_count(flat.bags) / std::ssize(block.features);
  std::int64_t column = 0;
  std::int64_t start = 0;
  for (std::int64_t f = 0; const PlanFeature& feature : block.features) {
    const TensorReader& table = tensors_[first_position + feature.table];
    require_match(table.dims() >= 2);
    const std::int64_t width = feature.code == absent ? table.sizes()[1] : feature.width;
    require_match(width <= grad.width - column);
    FeatureInput input = is_flat ? cut(flat, f * bags, bags, start) : call.input(block, f);
    if (flat.choices.size != 0) input.choices = part_of(flat.choices, f * grad.rows, grad.rows);
    if (input.shared) input.choices = offsets_.emplace_back(grad.rows);  // all take bag 0
    if (input.shared && grad.rows == 0) input = without_samples(input);
    Batch batch{lookups_of(feature_of(feature), input),
                {moved_by(grad.data, column * row_bytes(grad.format, 1)), grad.format, grad.rows,
                 width, grad.stride_bytes}};
    batch.lookups.padding_idx = feature.padding_idx;
    if (feature.pooling == Pooling::max && width == grad.width) {
      batch.winners = winners;
    } else if (feature.pooling == Pooling::max) {
      require_match(std::ssize(winners) == grad.rows * grad.width);
      std::vector<std::int32_t>& own = winners_.emplace_back(grad.rows * width);
      for (std::int64_t row = 0; row < grad.rows; ++row)
        std::copy_n(winners.data() + row * grad.width + column, width, own.data() + row * width);
      batch.winners = own;
    }
    const std::int64_t earlier =
        std::exchange(last_part_of_[first_position + feature.table], std::ssize(parts_));
    parts_.push_back(
        {&feature, &block.inputs[is_flat ? 0 : f], &call, first_position, start, earlier, batch});
    start += is_flat ? input.indices.size : 0;
    column += width;
    ++f;
  }
  require_match(column == grad.width);
}

// The bags from `first_bag` on, whose lookups begin at `start`.
FeatureInput Backward::cut(const FeatureInput& flat, std::int64_t first_bag, std::int64_t bags,
                           std::int64_t start) {
  const Bags& all = flat.bags;
  FeatureInput own{.bags = Bags::fixed(bags, all.length)};
  std::int64_t count = bags * all.length;
  if (all.form != Bags::Form::fixed) {
    require_match(all.form != Bags::Form::starts);
    const bool has_lengths = all.form == Bags::Form::lengths;
    Integers& offsets = offsets_.emplace_back(bags + 1);
    for (std::int64_t bag = 0; bag < bags; ++bag) {
      const std::int64_t value = element(all.values, first_bag + bag + (has_lengths ? 0 : 1));
      require_match(value >= 0 && value <= flat.indices.size);
      offsets[bag + 1] = has_lengths ? offsets[bag] + value : value - start;
    }
    own.bags = Bags::offsets(offsets);
    count = offsets.back();
  }
  own.indices = part_of(flat.indices, start, count);
  if (const Vector& weights = flat.sample_weights; weights.data != nullptr) {
    own.sample_weights = {moved_by(weights.data, start * row_bytes(weights.format, 1)),
                          weights.format, count};
  }
  return own;
}

bool Backward::batches_of(std::int64_t position, std::vector<Batch>& batches) const {
  batches.clear();
  bool by_freq = false;
  for (std::int64_t at = last_part_of_[position]; at != absent; at = parts_[at].earlier) {
    batches.push_back(parts_[at].batch);
    by_freq = parts_[at].feature->by_freq;
  }
  std::ranges::reverse(batches);
  return by_freq;
}

std::vector<OptionalTensor> Backward::gradients(const std::vector<bool>& needed, Runner run) {
  require_match(needed.size() <= tensors_.size());
  const auto is_needed = [&](std::int64_t at) { return at < std::ssize(needed) && needed[at]; };
  std::vector<OptionalTensor> found(tensors_.size());
  std::vector<const Part*> parts;
  for (const Part& part : parts_) {
    if (is_needed(part.table())) parts.push_back(&part);
    const std::int64_t weights = part.first_position + part.input->sample_weights;
    if (part.input->sample_weights != absent && is_needed(weights))
      add_sample_weights(part, weights, found[weights], run);
  }
  // The tables of one kind share a call of the library.
  const auto kind = [&](const Part* part) {
    return std::tuple(part->feature->sparse, part->feature->by_freq,
                      tensors_[part->table()].type());
  };
  if (!std::ranges::is_sorted(parts, {}, kind)) std::ranges::stable_sort(parts, {}, kind);
  for (auto first = parts.begin(); first != parts.end();) {
    const auto last = std::ranges::upper_bound(first, parts.end(), kind(*first), {}, kind);
    add_tables({first, last}, found, run);
    first = last;
  }
  return found;
}

void Backward::add_tables(std::span<const Part* const> parts, std::vector<OptionalTensor>& found,
                          Runner run) const {
  struct Target {
    std::int64_t position;
    std::array<std::int64_t, 2> shape;
    std::int64_t lookups = 0;
    OptionalTensor rows = std::nullopt;
  };
  std::vector<Target> targets;
  targets.reserve(parts.size());
  std::vector<Batch> batches;
  batches.reserve(parts.size());
  Integers numbers(tensors_.size(), absent);
  for (const Part* part : parts) {
    std::int64_t& number = numbers[part->table()];
    if (number == absent) {
      const Shape sizes = tensors_[part->table()].sizes();
      number = std::ssize(targets);
      targets.push_back({part->table(), {sizes[0], sizes[1]}});
    }
    targets[number].lookups += part->batch.lookups.indices.size;
    batches.emplace_back(part->batch).lookups.table = number;
  }

  const ScalarType type = tensors_[parts[0]->table()].type();
  const BackwardOptions options{.scale_grad_by_freq = parts[0]->feature->by_freq};
  if (!parts[0]->feature->sparse) {
    std::vector<MutableMatrix> matrices;
    for (const Target& target : targets)
      matrices.push_back(
          output_matrix(found[target.position].emplace(allocate(target.shape, type))));
    run([&] { backward(matrices, batches, options, execution()); });
    return;
  }
  std::vector<SparseGradient> sparse;
  std::vector<Tensor> values;
  sparse.reserve(targets.size());
  values.reserve(targets.size());
  for (Target& target : targets) {
    const std::int64_t room = std::min(target.lookups, target.shape[0]);
    const Tensor& rows = target.rows.emplace(allocate({1, room}, ScalarType::Long));
    sparse.push_back(
        {.table_rows = target.shape[0],
         .rows = {static_cast<std::int64_t*>(rows.mutable_data_ptr()),
                  static_cast<std::size_t>(room)},
         .values = output_matrix(values.emplace_back(allocate({room, target.shape[1]}, type)), type,
                                 room, target.shape[1])});
  }
  run([&] { sparse_backward(sparse, batches, options, execution()); });
  for (std::size_t t = 0; t < targets.size(); ++t) {
    const Target& target = targets[t];
    found[target.position] = coalesced(target.shape, type, std::move(targets[t].rows).value(),
                                       std::move(values[t]), sparse[t].count);
  }
}

void Backward::add_sample_weights(const Part& part, std::int64_t position, OptionalTensor& gradient,
                                  Runner run) const {
  const TensorReader& weights = tensors_[position];
  if (!gradient) {  // zeros stay for the features that do not sum, and past the last bag
    gradient = allocate(weights.sizes(), weights.type());
    if (weights.count() != 0)
      std::memset(gradient->mutable_data_ptr(), 0, weights.count() * gradient->element_size());
    if (const Shape sizes = weights.sizes(); part.input->has_columns)
      gradient = as_matrix(*gradient, {sizes[0], sizes[1]}, {1, sizes[0]});
  }
  Batch batch = part.batch;
  const Vector& given = batch.lookups.sample_weights;
  if (given.size == 0) return;
  batch.lookups.padding_idx = feature_of(*part.feature).padding_idx;
  const MutableVector own{static_cast<std::byte*>(gradient->mutable_data_ptr()) +
                              part.first_lookup * row_bytes(given.format, 1),
                          given.format, given.size};
  const Table table = part.call->table(*part.feature);
  run([&] {
    if (part.feature->code != absent) return packed_weights_backward(table, batch, own);
    sample_weights_backward(table.weight, batch, own, execution());
  });
}

}  // namespace bagjit::python
