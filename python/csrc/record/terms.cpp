#include "terms.hpp"

#include <torch/csrc/stable/ops.h>

#include <bit>
#include <cstring>
#include <memory>

#include "../runtime.hpp"
#include "bagjit/convert.hpp"
#include "calls.hpp"

namespace bagjit::python {
namespace {

constexpr const char* part_kind = "bagjit.Part";

struct KeptBatch {
  Batch batch;
  std::unique_ptr<std::byte[]> memory;  // NOLINT(modernize-avoid-c-arrays)
  std::int64_t bytes;
  OptionalTensor rows = std::nullopt;  // replaces its indices, once somebody may change them
};

std::int64_t index_bytes(const Indices& values) {
  return values.size << (1 + static_cast<int>(values.type));
}

// Short rows are copied with no call.
void copy_rows(std::byte* target, const Matrix& matrix, std::int64_t first, std::int64_t last) {
  const auto copy = [&](auto bytes) {
    const auto* const source = static_cast<const std::byte*>(matrix.data);
    for (std::int64_t row = first; row < last; ++row)
      std::memcpy(target + row * bytes, source + row * matrix.stride_bytes, bytes);
  };
  const std::int64_t bytes = row_bytes(matrix.format, matrix.width);
  if (bytes == 4) return copy(std::integral_constant<std::int64_t, 4>{});
  if (bytes == 64) return copy(std::integral_constant<std::int64_t, 64>{});
  copy(bytes);
}

}  // namespace

Object PartMaker::add(const Batch& batch) {
  Batch own = batch;
  Lookups& lookups = own.lookups;
  Matrix& gradient = own.grad_output;
  const std::int64_t row = row_bytes(gradient.format, gradient.width);
  const std::int64_t rows =
      gradient.stride_bytes == 0 ? std::min(gradient.rows, 1L) : gradient.rows;
  const void* winners = own.winners.data();
  const std::array<std::pair<const void**, std::int64_t>, 5> arrays{
      {{&lookups.indices.data, index_bytes(lookups.indices)},
       {&lookups.bags.values.data, index_bytes(lookups.bags.values)},
       {&lookups.sample_weights.data,
        row_bytes(lookups.sample_weights.format, 1) * lookups.sample_weights.size},
       {&lookups.choices.data, index_bytes(lookups.choices)},
       {&winners, own.winners.size_bytes()}}};
  const auto aligned = [](std::int64_t bytes) { return (bytes + 7) & ~7; };
  std::int64_t total = aligned(rows * row);
  for (const auto& [data, bytes] : arrays) total += aligned(bytes);

  constexpr std::size_t cache_line = 64;
  auto memory = std::make_unique_for_overwrite<std::byte[]>(total + cache_line);  // NOLINT
  std::byte* next = memory.get() + -std::bit_cast<std::uintptr_t>(memory.get()) % cache_line;
  if (rows * row != 0 && (gradient.stride_bytes == row || rows == 1)) {
    std::memcpy(next, gradient.data, rows * row);
  } else if (rows * row != 0) {
    strided_.emplace_back(next, gradient);
  }
  gradient.data = std::exchange(next, next + aligned(rows * row));
  if (gradient.stride_bytes != 0) gradient.stride_bytes = row;
  for (const auto& [data, bytes] : arrays) {
    if (*data != nullptr) *data = std::memcpy(next, *data, bytes);
    next += aligned(bytes);
  }
  own.winners = {static_cast<const std::int32_t*>(winners), own.winners.size()};
  return capsule_of(KeptBatch{own, std::move(memory), total}, part_kind);
}

// They are mostly columns of one matrix, which a few rows at a time read from end to end.
void PartMaker::finish() {
  constexpr std::int64_t together = 16;
  for (std::int64_t first = 0; !strided_.empty(); first += together) {
    for (const auto& [target, matrix] : strided_)
      copy_rows(target, matrix, first, std::min(first + together, matrix.rows));
    std::erase_if(strided_, [&](const auto& copy) { return copy.second.rows <= first + together; });
  }
}

Object new_part(const Batch& batch) {
  PartMaker maker;
  Object part = maker.add(batch);
  maker.finish();
  return part;
}

std::int64_t bytes_of_part(PyObject* part) { return inside<KeptBatch>(part, part_kind).bytes; }

void Terms::add(PyObject* parts, std::int64_t table) {
  for (Py_ssize_t number = 0; number < PyList_Size(parts); ++number) {
    const Object& part = parts_.emplace_back(shared(PyList_GetItem(parts, number)));
    add(inside<KeptBatch>(part.get(), part_kind).batch, table);
  }
}

// The library wants one format for all the gradients of a table.
void Terms::add(Batch batch, std::int64_t table) {
  batch.lookups.table = table;
  const bool differs = !batches.empty() && batches.back().lookups.table == table &&
                       batches.back().grad_output.format != batch.grad_output.format;
  batches.push_back(batch);
  for (auto own = batches.rbegin(); differs && own != batches.rend(); ++own) {
    if (own->lookups.table == table) widen(own->grad_output);
  }
}

void Terms::widen(Matrix& gradient) {
  if (gradient.format == Format::fp32) return;
  const auto [data, format, rows, width, stride] = gradient;
  const Tensor& wide = widened_.emplace_back(allocate({rows, width}, ScalarType::Float));
  auto* const target = static_cast<float*>(wide.mutable_data_ptr());
  const std::int64_t together = stride == row_bytes(format, width) ? rows : 1;
  for (std::int64_t row = 0; row < rows; row += together) {
    convert({static_cast<const std::byte*>(data) + row * stride, format, together * width},
            {target + row * width, Format::fp32, together * width});
  }
  gradient = output_matrix(wide);
}

std::pair<Tensor, Tensor> Terms::sums(std::int64_t rows, std::int64_t width, bool by_freq) {
  std::int64_t room = 0;
  for (const Batch& batch : batches) room = std::min(room + batch.lookups.indices.size, rows);
  Tensor distinct = allocate({room}, ScalarType::Long);
  Tensor values = allocate({room, width}, ScalarType::Float);
  SparseGradient found{.table_rows = rows,
                       .rows = elements_of<std::int64_t>(distinct, ScalarType::Long, "rows"),
                       .values = output_matrix(values)};
  without_gil([&] {
    sparse_backward({&found, 1}, batches, {.scale_grad_by_freq = by_freq}, execution());
  });
  return {torch::stable::narrow(distinct, 0, 0, found.count),
          torch::stable::narrow(values, 0, 0, found.count)};
}

void Terms::add_to(const Tensor& dense) {
  WritableTable sum(dense);
  without_gil([&] { backward({&sum.matrix(), 1}, batches, {.accumulate = true}, execution()); });
  sum.commit();
}

Object part_of_rows(Arguments arguments) {
  Tensor rows = tensor_of(unpack<2>(arguments)[0]);
  Tensor values = tensor_of(arguments[1]);
  return new_part(batch_of_rows(indices_of(rows, "rows"), matrix_of(values, "a gradient")));
}

Object rows_of_part(Arguments arguments) {
  auto& kept = inside<KeptBatch>(unpack<1>(arguments)[0], part_kind);
  if (kept.rows) return to_python(*kept.rows);
  Lookups& lookups = kept.batch.lookups;
  const Tensor rows = allocate({lookups.indices.size}, ScalarType::Long);
  const std::span values = elements_of<std::int64_t>(rows, ScalarType::Long, "rows");
  const auto read = [&]<class Index>(Index) {
    std::copy_n(static_cast<const Index*>(lookups.indices.data), values.size(), values.begin());
  };
  if (lookups.indices.type == IndexType::int16) read(std::int16_t{});
  if (lookups.indices.type == IndexType::int32) read(std::int32_t{});
  if (lookups.indices.type == IndexType::int64) read(std::int64_t{});
  if (lookups.padding_idx) std::ranges::replace(values, *lookups.padding_idx, padding_row);
  lookups.indices = values;
  lookups.padding_idx.reset();
  lookups.translated = true;
  return to_python(kept.rows.emplace(rows));
}

Object sum_parts(Arguments arguments) {
  const auto [parts, rows, width] = unpack<3>(arguments);
  const auto [found, values] = Terms(parts).sums(required_integer(rows), required_integer(width));
  return owned(PyTuple_Pack(2, to_python(found).get(), to_python(values).get()));
}

Object add_parts(Arguments arguments) {
  const auto [parts, dense] = unpack<2>(arguments);
  Terms(parts).add_to(tensor_of(dense));
  return nullptr;
}

}  // namespace bagjit::python
