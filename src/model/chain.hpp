// A model's file and the deltas after it. A server that starts again needs every one of them.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace bagjit {

// Throws if the file at `path` is a delta.
void require_place_for_model(const std::string& path);

// The deltas that an exporter has saved since its last whole model. Files are known by what they
// hold, so a link or another spelling of a path changes nothing.
class Chain {
 public:
  // The rows of the file at `path`, if it is the last delta.
  [[nodiscard]] std::optional<std::int64_t> rows_if_last(const std::string& path) const;
  // Throws if the file at `path` is a whole model or one of these deltas. If not, `add` cannot
  // fail.
  void prepare_to_add(const std::string& path);
  void add(std::uint64_t base, std::uint64_t version, std::int64_t rows) noexcept;

 private:
  using Link = std::pair<std::uint64_t, std::uint64_t>;  // from a version, to another

  std::vector<Link> links_;
  std::int64_t last_rows_ = 0;
};

}  // namespace bagjit
