// What the program prints: a table, JSON or a progress bar.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace bagjit::cli {

// Named values, in the order in which they are shown.
using Value = std::variant<std::int64_t, double, std::string>;
using Record = std::vector<std::pair<std::string, Value>>;

// The records have the same names. What is equal in all of them goes above the table.
void print_table(const std::vector<Record>& records);
// An object for one record, and an array of objects for more.
void print_json(const std::vector<Record>& records);
void print_json(const Record& record, const std::string& list_name,
                const std::vector<Record>& list);

// Drawn on stderr, if that is a terminal and there are several steps.
class Progress {
 public:
  explicit Progress(std::size_t steps);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void advance();

 private:
  void draw() const;

  std::size_t steps_;
  std::size_t done_ = 0;
  bool shown_;
};

}  // namespace bagjit::cli
