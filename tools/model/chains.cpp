// verify and compact: a model with its deltas applied.
#include <filesystem>
#include <list>
#include <map>
#include <set>
#include <span>

#include "kernel/integers.hpp"
#include "meter.hpp"
#include "model/finite.hpp"
#include "model/hashes.hpp"
#include "model/stored_model.hpp"
#include "model/tensors.hpp"

namespace bagjit::tool {
namespace {

struct Link {
  std::string path;
  std::optional<std::uint64_t> base;
  std::uint64_t version;
  std::int64_t bytes;
};

Link link_at(const std::string& path) {
  return files::about_file("", path, [&] {
    const auto description = files::from_metadata(safetensors::OpenFile(path).read_metadata());
    return Link{path, description.base, description.version,
                static_cast<std::int64_t>(std::filesystem::file_size(path))};
  });
}

using Waiting = std::multimap<std::uint64_t, Link>;  // by their bases

// Takes the deltas that lead on from a version, in an order that uses them all if one does: a shell
// lists delta-10 before delta-2, and a model may stay at a version or come back to it. This is
// Hierholzer's search.
std::list<Link> take_trail(Waiting& waiting, std::uint64_t version) {
  std::list<Link> open;
  std::list<Link> trail;
  while (true) {
    const auto next = waiting.find(open.empty() ? version : open.back().version);
    if (next != waiting.end()) {
      open.push_back(std::move(waiting.extract(next).mapped()));
    } else if (!open.empty()) {
      trail.splice(trail.begin(), open, std::prev(open.end()));
    } else {
      return trail;
    }
  }
}

// A version that more deltas leave than reach, if there is one.
std::uint64_t version_after_gap(const Waiting& waiting) {
  std::multiset<std::uint64_t> reached;
  for (const auto& [base, link] : waiting) reached.insert(link.version);
  for (const auto& [base, link] : waiting) {
    if (waiting.count(base) > reached.count(base)) return base;
  }
  return waiting.begin()->first;
}

std::unique_ptr<StoredModel> followed(const CommandLine& given, Loading loading) {
  Waiting waiting;
  std::int64_t bytes = link_at(given.files[0]).bytes * (loading == Loading::mapped ? 1 : 2);
  for (const std::string& path : std::span(given.files).subspan(1)) {
    const Link link = link_at(path);
    waiting.emplace(link.base.value_or(0), link);
    bytes += link.bytes;
  }
  const Meter meter(given, "checking", bytes);
  auto model = files::about_file("", given.files[0], [&] {
    return std::make_unique<StoredModel>(OpenedFile(given.files[0], loading));
  });
  while (!waiting.empty()) {
    const bool has_next = waiting.contains(model->version());
    const std::uint64_t start = has_next ? model->version() : version_after_gap(waiting);
    for (const Link& link : take_trail(waiting, start)) {
      files::about_file("", link.path, [&] {
        Delta delta = model->check(OpenedFile(link.path, Loading::automatic));
        model->apply(delta);
      });
    }
  }
  return model;
}

// The sum of the hashes of the rows that a delta has for a table.
std::uint64_t hash_of_listed(const files::StoredTable& table, OpenedFile& delta) {
  const Change change = listed_change(table, delta);
  if (const auto i = first_not_finite(table.format, table.width, change.bytes, change.count))
    refuse_row(table.name, read<std::int64_t>(change.rows, *i), not_finite);
  std::uint64_t hash = 0;
  for (std::int64_t i = 0; i < change.count; ++i) hash += hash_of_row(table, change, i);
  return hash;
}

void verify_delta_alone(OpenedFile delta) {
  const files::Description& description = delta.description;
  if (!description.delta_hash)
    throw files::FormatError("a delta of 0.2.0 has no hash of its own: name its base before it");
  std::vector<std::uint64_t> sums;
  for (const files::StoredTable& table : description.tables)
    sums.push_back(hash_of_listed(table, delta));
  bool is_sound = version_of(description) == description.version &&
                  hash_of_delta(description, sums) == description.delta_hash;
  for (const auto& [entry, blob] : extras_of(description)) {
    if (!delta.tensors.contains(entry.name)) continue;
    is_sound &= blob_of({static_cast<const char*>(take_tensor(delta, entry)), entry.bytes}) == blob;
  }
  require_all_taken(delta);
  if (!is_sound) throw files::FormatError("its bytes do not match their hash: the file is damaged");
}

}  // namespace

void verify(const CommandLine& given) {
  const Link first = link_at(given.files[0]);
  if (first.base && given.files.size() == 1) {
    files::about_file("", first.path, [&] {
      const Meter meter(given, "checking", first.bytes);
      verify_delta_alone(OpenedFile(first.path, Loading::automatic));
    });
    std::cout << "sound: a delta from version " << files::hexadecimal(*first.base) << " to "
              << files::hexadecimal(first.version) << '\n';
    return;
  }
  // Mapped, since a model may be larger than memory.
  const std::unique_ptr<StoredModel> model = followed(given, Loading::mapped);
  model->require_finite();
  std::cout << "sound: version " << files::hexadecimal(model->version()) << '\n';
}

void compact(const CommandLine& given) {
  const std::unique_ptr<StoredModel> model = followed(given, Loading::automatic);
  const auto has_unused_rows = [](const files::StoredTable& table) {
    return table.keying == files::Keying::ids && table.leading_rows() != table.used_rows;
  };
  save_output(given, model->model(),
              std::ranges::any_of(model->description().tables, has_unused_rows));
}

}  // namespace bagjit::tool
