// Where a run's arrays come from: the input file, or the seed for what the file lacks.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "array.hpp"
#include "files/mapped_file.hpp"
#include "settings.hpp"

namespace bagjit::cli {

// Nothing unless its dtype is one of FP8's.
std::optional<Format> fp8_format(const safetensors::Tensor& tensor);

class Source {
 public:
  // Conversions run under `execution`.
  Source(Settings settings, const Execution& execution);

  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] const Execution& execution() const { return execution_; }
  [[nodiscard]] const safetensors::Contents& file() const { return file_; }
  [[nodiscard]] bool has_file() const { return !settings_.input.empty(); }
  [[nodiscard]] bool has(const std::string& name) const { return file_.tensors.contains(name); }

  // The file's tensor of that name, in place where the library can read it as it is.
  [[nodiscard]] const safetensors::Tensor& tensor(const std::string& name) const;
  [[nodiscard]] Integers integers(const std::string& name) const;
  [[nodiscard]] Array floats(const std::string& name) const;
  // Floats in the type that --dtype names, if it names one.
  [[nodiscard]] Array parameters(const std::string& name) const;
  // The same, for a tensor that must be [rows, width].
  [[nodiscard]] Array table(const std::string& name) const;
  [[nodiscard]] Array bytes_as(const std::string& name, Format format, std::int64_t width) const;

  [[nodiscard]] Array generate(const std::string& name, Format format, const Shape& shape) const;
  // The file's, which must have the output's shape, or a generated one.
  [[nodiscard]] Array grad_output(Format format, const Shape& shape) const;

  // Each fails at once, so that nothing large is read or generated for a run that cannot finish.
  void require_at_most(const std::string& what, std::int64_t count, std::int64_t limit) const;
  void require_width(const std::string& name) const;
  void require_room(double bytes) const;
  // Fails if --rows or --width contradicts the file's array.
  void check_flags(const std::string& name, const Array& array) const;
  [[noreturn]] void fail(const std::string& problem) const;
  // Says on stderr, once, how the file was understood.
  void note(const std::string& remark) const;

 private:
  [[nodiscard]] Array stored_floats(const std::string& name) const;
  [[nodiscard]] Array narrowed(const std::string& name, const Array& array) const;

  Settings settings_;
  Execution execution_;
  safetensors::MappedFile file_;
};

inline constexpr Format default_dtype = Format::bf16;
inline constexpr std::int64_t default_rows = 100'000;
inline constexpr std::int64_t default_width = 128;
inline constexpr std::int64_t default_bag_length = 20;

}  // namespace bagjit::cli
