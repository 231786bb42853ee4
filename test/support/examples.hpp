// Small tables whose right results can be written down.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "bagjit/error.hpp"
#include "support/check.hpp"
#include "support/executions.hpp"

namespace bagjit::test {

inline constexpr ErrorCode invalid = ErrorCode::invalid_argument;

using Ints = std::vector<std::int64_t>;
using Values = std::vector<double>;

// Whole vectors and a tail, on both instruction sets.
inline constexpr std::int64_t example_width = 37;

// Every column of row r holds values[r].
inline Array uniform_rows(Format format, const Values& values, std::int64_t width = example_width,
                          Layout layout = {}) {
  model::Grid grid;
  for (const double value : values) grid.emplace_back(width, value);
  return {format, grid, width, layout};
}

inline Array powers_of_two(Format format = Format::fp32) {
  return uniform_rows(format, {1, 2, 4, 8, 16});
}

// The reverse of uniform_rows, which fails unless the columns agree.
inline Values row_values(const Array& array) {
  Values values;
  for (std::int64_t r = 0; r < array.rows(); ++r) values.push_back(array.at(r, 0));
  array.check_same_bits(uniform_rows(array.format(), values, array.width()));
  return values;
}

// What `call` leaves in a copy of `start`, which must be the same on every execution.
inline Values result_of(const Array& start,
                        const std::function<void(const MutableMatrix&, const Execution&)>& call) {
  return row_values(same_bits_on(every_execution(), [&](const Execution& execution) {
    const Array result = start.clone();
    call(result.matrix(), execution);
    return Arrays{result};
  })[0]);
}

// Fails unless `call` throws an Error with this code, whose message holds each of the phrases.
inline void check_refused(ErrorCode code, const std::vector<std::string>& phrases,
                          const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    const std::string message = error.what();
    require(error.code() == code, "code ", static_cast<int>(error.code()), " instead of ",
            static_cast<int>(code), " for: ", message);
    for (const std::string& phrase : phrases) {
      require(message.find(phrase) != std::string::npos, '"', phrase, "\" is not in: ", message);
    }
    return;
  }
  throw Mismatch(text("no error about ", phrases.at(0)));
}

}  // namespace bagjit::test
