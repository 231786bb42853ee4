#include "source.hpp"

#include <algorithm>
#include <cstring>
#include <iostream>
#include <map>
#include <numeric>
#include <set>
#include <stdexcept>
#include <utility>

#include "bagjit/forward.hpp"
#include "random.hpp"

namespace bagjit::cli {
namespace {

using safetensors::Tensor;

// A file's own words, made safe for a terminal.
std::string printable(const std::string& text) {
  std::string shown = text.substr(0, 60);
  for (char& letter : shown) {
    if (letter < ' ' || letter > '~') letter = '?';
  }
  return shown;
}

std::string list_names(const safetensors::Contents& file) {
  std::string names;
  for (const auto& [name, tensor] : file.tensors) {
    if (names.size() > 200) return names + ", ...";
    names += (names.empty() ? "" : ", ") + printable(name);
  }
  return names.empty() ? "none" : names;
}

template <class Integer>
Integers widen(const Source& source, const std::string& name) {
  const Tensor& tensor = source.tensor(name);
  Integers wide = Integers::zeros(tensor.shape);
  for (std::size_t i = 0; i < wide.values.size(); ++i) {
    Integer value = 0;
    std::memcpy(&value, &tensor.data[i * sizeof value], sizeof value);
    if (!std::in_range<std::int64_t>(value)) {
      source.fail(name + "[" + std::to_string(i) + "] = " + std::to_string(value) +
                  ": must be below 2^63");
    }
    wide.values[i] = +value;
  }
  return wide;
}

// The library reads FP8 only in lookups, so this looks up every row.
Array decoded(const Array& fp8, const Execution& execution) {
  const Integers rows = Integers::zeros({fp8.rows()});
  std::iota(rows.values.begin(), rows.values.end(), std::int64_t{0});
  Array values(Format::fp32, fp8.shape());
  forward(fp8.matrix(), {.indices = rows.view, .pooling = Pooling::none}, values.mutable_matrix(),
          {}, execution);
  return values;
}

}  // namespace

std::optional<Format> fp8_format(const Tensor& tensor) {
  if (tensor.dtype == "F8_E4M3") return Format::fp8_e4m3;
  if (tensor.dtype == "F8_E5M2") return Format::fp8_e5m2;
  return std::nullopt;
}

Source::Source(Settings settings, const Execution& execution)
    : settings_(std::move(settings)), execution_(execution) {
  if (has_file()) file_ = safetensors::map_file(settings_.input);
}

const Tensor& Source::tensor(const std::string& name) const {
  if (!has(name)) fail("there is no tensor named " + name + " (it has: " + list_names(file_) + ")");
  const Tensor& found = file_.tensors.at(name);
  if (found.shape.empty()) fail(name + " is a scalar: must be an array");
  if (std::ranges::max(found.shape) > max_rows) {
    fail(name + " has shape " + to_text(found.shape) + ", which is too large: no extent may pass " +
         std::to_string(max_rows));
  }
  return found;
}

Integers Source::integers(const std::string& name) const {
  const Tensor& found = tensor(name);
  require_at_most("the size of " + name, found.elements(),
                  max_lookups + (name == "offsets" ? 1 : 0));
  const std::map<std::string, IndexType> in_place{
      {"I16", IndexType::int16}, {"I32", IndexType::int32}, {"I64", IndexType::int64}};
  if (in_place.contains(found.dtype)) {
    const Indices view(found.data.data(), in_place.at(found.dtype), found.elements());
    return {.shape = found.shape, .view = view, .owner = file_.pages};
  }
  if (found.dtype == "I8") return widen<std::int8_t>(*this, name);
  if (found.dtype == "U8") return widen<std::uint8_t>(*this, name);
  if (found.dtype == "U16") return widen<std::uint16_t>(*this, name);
  if (found.dtype == "U32") return widen<std::uint32_t>(*this, name);
  if (found.dtype == "U64") return widen<std::uint64_t>(*this, name);
  fail(name + " has dtype " + printable(found.dtype) + ": must hold integers, such as I32 or I64");
}

Array Source::stored_floats(const std::string& name) const {
  const Tensor& found = tensor(name);
  for (const Format format : float_formats) {
    if (dtype_of(format) == found.dtype) {
      const std::int64_t stride = found.shape.back() * row_bytes(format, 1);
      return {format, found.shape, found.data.data(), stride, file_.pages};
    }
  }
  if (const auto format = fp8_format(found)) {
    require_width(name);
    note(name + " is FP8, and is read as fp32");
    return decoded({*format, found.shape, found.data.data(), found.shape.back(), file_.pages},
                   execution_);
  }
  fail(name + " has dtype " + printable(found.dtype) +
       ": must be F32, BF16, F16, F64, F8_E4M3 or F8_E5M2");
}

// NumPy saves fp64 by default, which only forward and backward compute in.
Array Source::narrowed(const std::string& name, const Array& array) const {
  const bool takes_fp64 =
      !settings_.format && (settings_.pools() || settings_.command == Command::backward);
  if (array.format() != Format::fp64 || takes_fp64) return array;
  note(name + " is fp64, and is read as fp32");
  return array.as(Format::fp32, execution_);
}

Array Source::floats(const std::string& name) const { return narrowed(name, stored_floats(name)); }

Array Source::parameters(const std::string& name) const {
  require_width(name);
  return settings_.dtype ? stored_floats(name).as(*settings_.dtype, execution_) : floats(name);
}

Array Source::table(const std::string& name) const {
  const Shape& shape = tensor(name).shape;
  if (shape.size() != 2) fail(name + " has shape " + to_text(shape) + ": must be [rows, width]");
  return parameters(name);
}

Array Source::bytes_as(const std::string& name, Format format, std::int64_t width) const {
  const Tensor& found = tensor(name);
  return {format, {found.shape[0], width}, found.data.data(), found.shape[1], file_.pages};
}

Array Source::generate(const std::string& name, Format format, const Shape& shape) const {
  return Random(settings_.seed, name).floats(format, shape, execution_);
}

Array Source::grad_output(Format format, const Shape& shape) const {
  if (!has("grad_output")) return generate("grad_output", format, shape);
  const Shape& found = tensor("grad_output").shape;
  if (found != shape) {
    fail("grad_output has shape " + to_text(found) + ": must be the output's, " + to_text(shape));
  }
  return floats("grad_output");
}

void Source::require_at_most(const std::string& what, std::int64_t count,
                             std::int64_t limit) const {
  if (count <= limit) return;
  fail(what + " is " + std::to_string(count) + ": must be at most " + std::to_string(limit));
}

void Source::require_width(const std::string& name) const {
  require_at_most("the width of " + name, tensor(name).shape.back(), max_width);
}

void Source::require_room(double bytes) const {
  require_memory(settings_.check ? 2 * bytes : bytes);
}

void Source::check_flags(const std::string& name, const Array& array) const {
  const std::string found = name + " has shape " + to_text(array.shape()) + ", which contradicts ";
  if (settings_.rows.value_or(array.rows()) != array.rows()) fail(found + "--rows");
  if (settings_.width.value_or(array.width()) != array.width()) fail(found + "--width");
}

void Source::fail(const std::string& problem) const {
  throw std::runtime_error(has_file() ? settings_.input + ": " + problem : problem);
}

void Source::note(const std::string& remark) const {
  static std::set<std::string> said;
  if (said.insert(remark).second) {
    std::cerr << "bagjit-bench: note: " << settings_.input << ": " << remark << '\n';
  }
}

}  // namespace bagjit::cli
