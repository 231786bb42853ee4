#include "model/chain.hpp"

#include <algorithm>
#include <filesystem>

#include "files/description.hpp"
#include "files/mapped_file.hpp"

namespace bagjit {
namespace {

// Nothing, unless a model or a delta is there.
std::optional<files::Description> description_at(const std::string& path) {
  if (!std::filesystem::is_regular_file(path) || access(path.c_str(), R_OK) != 0)
    return std::nullopt;
  try {
    return files::from_metadata(safetensors::OpenFile(path).read_metadata());
  } catch (const files::FormatError&) {
    return std::nullopt;
  }
}

[[noreturn]] void refuse_to_replace(const char* what) {
  throw Error(ErrorCode::invalid_argument,
              std::string("it holds ") + what + ": choose another name, or remove that file first");
}

}  // namespace

void require_place_for_model(const std::string& path) {
  if (const auto earlier = description_at(path); earlier && earlier->base)
    refuse_to_replace("a delta, which a whole model never replaces");
}

std::optional<std::int64_t> Chain::rows_if_last(const std::string& path) const {
  const auto earlier = description_at(path);
  if (!earlier || !earlier->base || links_.empty()) return std::nullopt;
  return links_.back() == Link(*earlier->base, earlier->version) ? std::optional(last_rows_)
                                                                 : std::nullopt;
}

void Chain::prepare_to_add(const std::string& path) {
  if (const auto earlier = description_at(path)) {
    if (!earlier->base) refuse_to_replace("a whole model, which a delta never replaces");
    if (std::ranges::count(links_, Link(*earlier->base, earlier->version)) != 0) {
      throw Error(ErrorCode::invalid_argument,
                  "it holds an earlier delta, which is whole even if its call was interrupted: "
                  "keep that file, choose another name for this delta, and load both in order");
    }
  }
  if (links_.size() == links_.capacity()) links_.reserve(2 * links_.size() + 1);
}

void Chain::add(std::uint64_t base, std::uint64_t version, std::int64_t rows) noexcept {
  if (base == version) return;  // nothing needs a delta that changes nothing
  links_.emplace_back(base, version);
  last_rows_ = rows;
}

}  // namespace bagjit
