#include "report.hpp"

#include <unistd.h>

#include <algorithm>
#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>
#include <sstream>

namespace bagjit::cli {
namespace {

using Json = nlohmann::ordered_json;

std::string to_text(const Value& value) {
  std::ostringstream text;
  text << std::fixed << std::setprecision(2);
  std::visit([&](const auto& held) { text << held; }, value);
  return text.str();
}

// Measurements are columns even when there is only one run.
bool is_column(const std::vector<Record>& records, std::size_t field) {
  const auto& [name, first] = records.front()[field];
  if (name == "isa" || name == "threads" || name == "checksum" || name == "check") return true;
  return std::holds_alternative<double>(first) ||
         std::ranges::any_of(records, [&](const Record& record) {
           return record[field] != records.front()[field];
         });
}

void append_column(std::vector<std::string>& lines, const std::vector<std::string>& cells) {
  const std::size_t width = std::ranges::max(cells, {}, &std::string::size).size();
  for (std::size_t i = 0; i < lines.size(); ++i) {
    lines[i] += std::string(2 + width - cells[i].size(), ' ') + cells[i];
  }
}

Json to_json(const Record& record) {
  Json object = Json::object();
  for (const auto& field : record) {
    std::visit([&](const auto& held) { object[field.first] = held; }, field.second);
  }
  return object;
}

Json to_json(const std::vector<Record>& records) {
  Json array = Json::array();
  for (const Record& record : records) array.push_back(to_json(record));
  return array;
}

void print(const Json& json) {
  std::cout << json.dump(2, ' ', false, Json::error_handler_t::replace) << '\n';
}

}  // namespace

void print_table(const std::vector<Record>& records) {
  constexpr std::size_t line_width = 100;
  std::vector<std::string> heading;
  std::vector<std::string> lines(records.size() + 1);
  for (std::size_t field = 0; field < records.front().size(); ++field) {
    std::vector<std::string> cells{records.front()[field].first};
    for (const Record& record : records) cells.push_back(to_text(record[field].second));
    const std::string pair = cells[0] + ": " + cells[1];
    if (is_column(records, field)) {
      append_column(lines, cells);
    } else if (heading.empty() || heading.back().size() + 3 + pair.size() > line_width) {
      heading.push_back(pair);
    } else {
      heading.back() += "   " + pair;
    }
  }
  for (const std::string& line : heading) std::cout << line << '\n';
  std::cout << '\n';
  for (const std::string& line : lines) std::cout << line << '\n';
}

void print_json(const std::vector<Record>& records) {
  print(records.size() == 1 ? to_json(records.front()) : to_json(records));
}

void print_json(const Record& record, const std::string& list_name,
                const std::vector<Record>& list) {
  Json object = to_json(record);
  object[list_name] = to_json(list);
  print(object);
}

Progress::Progress(std::size_t steps)
    : steps_(steps), shown_(steps > 1 && isatty(STDERR_FILENO) == 1) {
  draw();
}

Progress::~Progress() {
  if (shown_) std::cerr << "\r\033[K";
}

void Progress::advance() {
  ++done_;
  draw();
}

void Progress::draw() const {
  if (!shown_) return;
  constexpr std::size_t length = 40;
  const std::size_t filled = length * done_ / steps_;
  std::cerr << "\r[" << std::string(filled, '#') << std::string(length - filled, '.') << "] "
            << done_ << '/' << steps_;
}

}  // namespace bagjit::cli
