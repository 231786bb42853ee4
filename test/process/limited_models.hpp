// What the tests of models under a memory limit share.
#pragma once

#include <cstring>

#include "models.hpp"

namespace bagjit::test {

inline PreparedModel limited(const std::string& path, std::int64_t limit,
                             const Signature& signature = {},
                             const Execution& execution = one_thread) {
  return {path, signature, ModelOptions{.execution = execution, .memory_limit = limit}};
}

// As the refusal of a smaller one names it.
inline std::int64_t least_limit(const std::string& path) {
  try {
    limited(path, 1);
  } catch (const Error& error) {
    const std::string message = error.what();
    const std::string before = "memory_limit = 1: must be ";
    require(error.code() == ErrorCode::out_of_memory && message.find(before) != std::string::npos,
            message);
    return std::stoll(message.substr(message.find(before) + before.size()));
  }
  throw Mismatch("a limit of one byte was accepted");
}

// One table, in which every value of row r is r + added[r].
class Numbered {
 public:
  static constexpr std::int64_t width = 64;
  static constexpr std::int64_t row_bytes = width * 4;

  explicit Numbered(std::int64_t rows) : values_(rows * width) {
    for (std::int64_t row = 0; row < rows; ++row) set(row, 0);
  }

  void set(std::int64_t row, std::int64_t added) {
    std::fill_n(&values_[row * width], width, static_cast<float>(row + added));
  }
  [[nodiscard]] Model model() const {
    return {{{"numbered", Matrix(values_.data(), std::ssize(values_) / width, width)}}};
  }

  // The value of each row, which must be the same in all its columns.
  static Ints look_up(const PreparedModel& served, const Ints& rows,
                      std::uint64_t* version = nullptr) {
    const std::int64_t count = std::ssize(rows);
    std::vector<float> output(count * width);
    const auto report = served.run({rows, Bags::fixed(count, 1)}, {output.data(), count, width});
    if (version != nullptr) *version = report.version;
    Ints values;
    for (const float* row = output.data(); std::ssize(values) < count; row += width) {
      require(std::memcmp(row, row + 1, row_bytes - 4) == 0, "a row is torn");
      values.push_back(static_cast<std::int64_t>(*row));
    }
    return values;
  }

 private:
  std::vector<float> values_;
};

inline Ints draw_rows(Random& random, std::int64_t count, std::int64_t rows) {
  Ints drawn(count);
  for (std::int64_t& row : drawn) row = random.between(0, rows - 1);
  return drawn;
}

inline Ints rows_from(std::int64_t first, std::int64_t count, std::int64_t step = 1) {
  Ints rows;
  for (std::int64_t i = 0; i < count; ++i) rows.push_back(first + i * step);
  return rows;
}

}  // namespace bagjit::test
