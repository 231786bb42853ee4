#include "ratings.hpp"

#include <csv.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <filesystem>
#include <fstream>
#include <optional>
#include <stdexcept>
#include <string_view>
#include <unordered_map>
#include <utility>

namespace {

constexpr std::uintmax_t max_file_bytes = std::uintmax_t{4}
                                          << 30U;  // MovieLens 32M has under 1 GiB
constexpr std::size_t max_row_bytes = 1U << 20U;
constexpr int last_header_line = 100;

using Row = std::vector<std::string>;

// The rows of a CSV file that are not blank, without the empty fields at their ends.
class CsvRows {
 public:
  CsvRows(const std::string& path, char delimiter) : path_(path), file_(path, std::ios::binary) {
    if (!file_) throw std::runtime_error(path + ": cannot be opened");
    csv_init(&parser_, 0);
    csv_set_delim(&parser_, delimiter);
  }
  CsvRows(const CsvRows&) = delete;
  CsvRows& operator=(const CsvRows&) = delete;
  ~CsvRows() { csv_free(&parser_); }

  std::optional<Row> next() {
    std::size_t bytes = 0;
    for (char byte = 0; !complete_ && file_.get(byte); previous_ = byte) {
      if (previous_ == '\n' || (previous_ == '\r' && byte != '\n')) ++line_;
      if (++bytes > max_row_bytes) fail("the row is longer than 1 MiB; is a quote left open?");
      if (byte == '\0') fail("this is not UTF-8 text; save the file as CSV in UTF-8");
      if (csv_parse(&parser_, &byte, 1, end_field, end_row, this) != 1) fail_to_parse();
    }
    if (!complete_ && csv_fini(&parser_, end_field, end_row, this) != 0) fail_to_parse();
    if (!std::exchange(complete_, false)) return std::nullopt;
    return std::exchange(row_, {});
  }

  // For the rows below the header, where a stray quote could swallow ratings.
  void refuse_stray_quotes() { csv_set_opts(&parser_, CSV_STRICT | CSV_STRICT_FINI); }

  [[nodiscard]] std::int64_t line() const { return line_; }

  [[noreturn]] void fail(const std::string& problem) const {
    throw std::runtime_error(path_ + ", line " + std::to_string(line_) + ": " + problem);
  }

 private:
  [[noreturn]] void fail_to_parse() {
    const int error = csv_error(&parser_);
    fail(error == CSV_EPARSE ? "a quote is misplaced or left open" : csv_strerror(error));
  }

  static void end_field(void* text, std::size_t size, void* self) {
    static_cast<CsvRows*>(self)->row_.emplace_back(
        std::string_view(static_cast<char*>(text), size));
  }

  static void end_row(int /*terminator*/, void* self) {
    auto& rows = *static_cast<CsvRows*>(self);
    while (!rows.row_.empty() && rows.row_.back().empty()) rows.row_.pop_back();
    rows.complete_ = !rows.row_.empty();
  }

  std::string path_;
  std::ifstream file_;
  csv_parser parser_{};
  Row row_;
  bool complete_ = false;
  char previous_ = '\n';
  std::int64_t line_ = 0;
};

// Only a name's letters count: "User ID" and "user_id" are userId, after a byte-order mark too.
std::string letters(const std::string& name) {
  std::string kept;
  for (const unsigned char letter : name) {
    if (std::isalnum(letter) != 0) kept += static_cast<char>(std::tolower(letter));
  }
  return kept;
}

struct Columns {
  std::size_t user;
  std::size_t film;
  std::size_t stars;
  std::size_t count;
};

// Passes over any title above the header.
std::optional<Columns> find_header(CsvRows& rows) {
  for (auto row = rows.next(); row && rows.line() <= last_header_line; row = rows.next()) {
    std::ranges::transform(*row, row->begin(), letters);
    const auto column = [&](const std::string& name) -> std::size_t {
      if (std::ranges::count(*row, name) > 1) rows.fail("two columns are named " + name);
      return std::ranges::find(*row, name) - row->begin();
    };
    const Columns columns{column("userid"), column("movieid"), column("rating"), row->size()};
    if (std::max({columns.user, columns.film, columns.stars}) < columns.count) return columns;
  }
  return std::nullopt;
}

float parse_stars(const CsvRows& rows, const std::string& field) {
  std::string text = field;
  std::ranges::replace(text, ',', '.');  // no rating is large enough to group thousands
  float stars = -1;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, stars).ptr != end || !(stars >= 0 && stars <= 5)) {
    rows.fail("the rating \"" + field.substr(0, 20) + "\" must be a number from 0 to 5");
  }
  return stars;
}

// Ids are labels, and may be sparse.
class Numbering {
 public:
  std::int32_t operator()(const std::string& id) {
    return numbers_.try_emplace(id, size()).first->second;
  }
  [[nodiscard]] std::int32_t size() const { return static_cast<std::int32_t>(numbers_.size()); }

 private:
  std::unordered_map<std::string, std::int32_t> numbers_;
};

Ratings read_body(CsvRows& rows, const Columns& columns) {
  Numbering users;
  Numbering films;
  std::vector<Rating> all;
  rows.refuse_stray_quotes();
  while (auto row = rows.next()) {
    if (row->size() > columns.count) {
      rows.fail("the row has " + std::to_string(row->size()) + " fields, but the header has " +
                std::to_string(columns.count));
    }
    row->resize(columns.count);
    const auto field = [&](std::size_t column, const std::string& name) -> const std::string& {
      if ((*row)[column].empty()) rows.fail("the " + name + " is missing");
      return (*row)[column];
    };
    all.push_back({users(field(columns.user, "userId")), films(field(columns.film, "movieId")),
                   parse_stars(rows, field(columns.stars, "rating"))});
  }
  return {std::move(all), users.size(), films.size()};
}

}  // namespace

Ratings read_ratings(const std::string& path) {
  std::error_code error;
  const std::uintmax_t bytes = std::filesystem::file_size(path, error);
  if (error) throw std::system_error(error, path);
  if (bytes > max_file_bytes) throw std::runtime_error(path + ": is larger than 4 GiB");
  // Spreadsheets save with any of these. The right one is the one that splits the header.
  for (const char delimiter : {',', ';', '\t', '|'}) {
    CsvRows rows(path, delimiter);
    if (const auto columns = find_header(rows)) return read_body(rows, *columns);
  }
  throw std::runtime_error(path + ": no header row names the columns userId, movieId and rating");
}
