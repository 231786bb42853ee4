#include "model/tensors.hpp"

#include <algorithm>
#include <tuple>

#include "kernel/layout.hpp"

namespace bagjit {
namespace {

using safetensors::Entry;

const char* dtype_of(Format format) {
  // clang-format off
  switch (format) {
    case Format::fp32: return "F32";
    case Format::bf16: return "BF16";
    case Format::fp16: return "F16";
    case Format::fp64: return "F64";
    case Format::fp8_e4m3: return "F8_E4M3";
    case Format::fp8_e5m2: return "F8_E5M2";
    case Format::fp8_tbe:
    case Format::int8: case Format::int4: case Format::int2:
    case Format::int8_tbe: case Format::int4_tbe: case Format::int2_tbe: break;
  }
  // clang-format on
  return "U8";
}

Entry list_entry(std::string name, const char* dtype, std::int64_t size) {
  return {std::move(name), dtype, {size}, size * safetensors::element_bytes(dtype)};
}

std::string describe(const std::string& dtype, const std::vector<std::int64_t>& shape) {
  std::string extents;
  for (std::size_t i = 0; i < std::min<std::size_t>(shape.size(), 3); ++i)
    extents += (i == 0 ? "" : ", ") + std::to_string(shape[i]);
  return safetensors::quoted(dtype.substr(0, 12)) + " [" + extents + "]";
}

}  // namespace

Entry weight_entry(const files::TableForm& table, std::int64_t rows) {
  const Layout& parts = layout(table.format);
  const std::int64_t bytes = parts.row_bytes(table.width);
  return {table.tensor("weight"),
          dtype_of(table.format),
          {rows, parts.quantized() ? bytes : table.width},
          static_cast<std::size_t>(rows * bytes)};
}

Entry ids_entry(const files::TableForm& table, std::int64_t rows) {
  return list_entry(table.tensor("ids"), "I64", rows);
}

Entry row_numbers_entry(const files::TableForm& table, std::int64_t rows) {
  return list_entry(table.tensor("rows"), "I64", rows);
}

Entry row_map_entry(const files::TableForm& table) {
  return list_entry(table.tensor("row_map"), "I32", table.map_size);
}

const void* take_tensor(safetensors::Contents& file, const Entry& expected) {
  const auto found = file.tensors.extract(expected.name);
  const auto name = [&] { return "tensor " + safetensors::quoted(expected.name); };
  if (found.empty()) throw files::FormatError(name() + " is missing");
  const safetensors::Tensor& tensor = found.mapped();
  if (tensor.dtype != expected.dtype || tensor.shape != expected.shape) {
    throw files::FormatError(name() + " is " + describe(tensor.dtype, tensor.shape) +
                             ", but its description needs " +
                             describe(expected.dtype, expected.shape));
  }
  return tensor.data.data();
}

void require_all_taken(const safetensors::Contents& file) {
  if (file.tensors.empty()) return;
  throw files::FormatError("tensor " + safetensors::quoted(file.tensors.begin()->first) +
                           " belongs to no table, feature or attachment");
}

std::optional<std::string> difference_in_form(const files::Description& from,
                                              const files::Description& to) {
  if (from.tables.size() != to.tables.size()) return "the number of tables";
  for (std::size_t i = 0; i < to.tables.size(); ++i) {
    const files::StoredTable& table = to.tables[i];
    files::TableForm form = static_cast<const files::TableForm&>(table);
    if (table.keying == files::Keying::ids) form.rows = from.tables[i].rows;
    if (form != from.tables[i])
      return "the name, format, shape or keys of table " + safetensors::quoted(table.name);
  }
  const auto fields = [](const files::StoredFeature& named) {
    const Feature& feature = named.feature;
    return std::tuple(std::string_view(named.name), feature.table, feature.pooling,
                      feature.padding_idx, feature.weighted, named.include_last_offset,
                      named.sequence, named.position_weights.has_value());
  };
  if (!std::ranges::equal(from.features, to.features, {}, fields, fields)) return "the features";
  return std::nullopt;
}

}  // namespace bagjit
