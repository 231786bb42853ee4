// Writing a model file, or a delta: the same tensors, for the rows whose hashes have changed.
#include "model/exporter.hpp"

#include <bit>
#include <numeric>

#include "bagjit/ids.hpp"
#include "files/progress.hpp"
#include "files/replace_file.hpp"
#include "model/chain.hpp"
#include "model/extras.hpp"
#include "model/hashes.hpp"
#include "model/pieces.hpp"
#include "model/table_source.hpp"
#include "model/tensors.hpp"
#include "plan/call.hpp"
#include "plan/tables.hpp"

namespace bagjit {
namespace {

using files::Description;
using safetensors::Entry;
using Hashes = std::vector<std::uint64_t>;
using RowList = std::vector<std::int64_t>;

// Where each tensor starts. The format allows no gaps, so those whose rows need the most alignment
// go first, and the size of each keeps the next one aligned.
class Placement {
 public:
  void add(Entry entry) {
    const auto rows = static_cast<std::size_t>(std::max<std::int64_t>(entry.shape[0], 1));
    by_alignment_[std::countr_zero(entry.bytes / rows | cache_line)].push_back(std::move(entry));
  }

  void settle(const Description& description) {
    for (auto group = by_alignment_.rbegin(); group != by_alignment_.rend(); ++group)
      entries_.insert(entries_.end(), group->begin(), group->end());
    std::size_t end = header(description).size();
    for (const Entry& entry : entries_) starts_[entry.name] = std::exchange(end, end + entry.bytes);
  }

  [[nodiscard]] std::string header(const Description& description) const {
    return safetensors::header_for(entries_, files::to_metadata(description), cache_line);
  }
  [[nodiscard]] std::size_t start_of(const files::TableForm& table, const char* part) const {
    return starts_.at(table.tensor(part));
  }
  [[nodiscard]] std::size_t start_of(const Entry& entry) const { return starts_.at(entry.name); }

 private:
  std::array<std::vector<Entry>, 7> by_alignment_;
  std::vector<Entry> entries_;
  std::map<std::string, std::size_t> starts_;
};

files::StoredFeature described(const ModelFeature& given) {
  files::StoredFeature stored{given.name, given.feature, given.include_last_offset, given.sequence};
  const std::span<const float> weights = std::exchange(stored.feature.position_weights, {});
  if (checked({"position_weights"}, weights).width == 0) return stored;
  require_finite_positions(given);
  stored.position_weights = blob_of(bytes_in(weights));
  stored.feature.weighted = false;
  return stored;
}

// Lays out the hashes of a table's rows for its next description, with room for all that it stores.
void keep_hashes(Hashes& kept, const files::StoredTable& before, const files::StoredTable& after,
                 const RowList& changed, const Hashes& hashes) noexcept {
  const std::uint64_t last = before.default_row ? kept.back() : 0;
  kept.resize(after.stored_rows());
  if (after.default_row) kept.back() = last;
  for (std::size_t i = 0; i < changed.size(); ++i) kept[after.position_of(changed[i])] = hashes[i];
}

class Export {
 public:
  Export(const Model& model, const Execution& execution, bool unused_rows) {
    std::vector<Table> tables;
    for (const ModelTable& each : model.tables) tables.push_back(TableSource::checkable(each));
    features_for(std::ssize(tables), {});  // checks their number
    require_at_most("features", std::ssize(model.features), max_tables);
    with_call(execution, [&](Call& call) { CheckedTables(call.arena, tables); });
    require_at_most("attachments", std::ssize(model.attachments), max_tables);
    for (const ModelFeature& feature : model.features)
      description.features.push_back(described(feature));
    for (const auto& [name, bytes] : model.attachments)
      description.attachments.push_back({name, blob_of(bytes)});
    for (const ModelTable& table : model.tables) {
      if (model.features.empty())
        description.features.push_back({table.name, {std::ssize(sources_)}});
      description.tables.push_back(
          sources_.emplace_back(table, window_, execution, unused_rows).description());
    }
    if (const auto fault = files::inconsistency(description))
      throw Error(ErrorCode::invalid_argument, *fault);
    extras_ = extras_of(description);
    bytes_of_extras_ = extras_of(model);
  }
  Export(const Export&) = delete;

  // `kept` is null, or gets the hash of each row of each table.
  void save_whole(const std::string& path, std::vector<Hashes>* kept) {
    require_place_for_model(path);
    for (const files::StoredTable& table : description.tables) {
      add_tensors(table, table.stored_rows());
      if (table.keying == files::Keying::row_map) placement_.add(row_map_entry(table));
      if (auto pieces = pieces_entry(table)) {
        placement_.add(std::move(*pieces));
        description.format_version = 2;
      }
      if (kept != nullptr) kept->emplace_back(table.stored_rows());
    }
    written_extras_.resize(extras_.size());
    std::iota(written_extras_.begin(), written_extras_.end(), 0);
    write_file(path, [&](std::size_t t, const files::Replacement& file) {
      files::StoredTable& table = description.tables[t];
      if (const auto& map = sources_[t].table().row_map)
        file.write(bytes_in(*map), placement_.start_of(table, "row_map"));
      write_rows(t, nullptr, file, [&](std::int64_t row, std::uint64_t hash) {
        table.hash += hash;
        if (kept != nullptr) (*kept)[t][table.position_of(row)] = hash;
      });
    });
  }

  std::int64_t save_delta(const std::string& path, const Description& base,
                          std::vector<Hashes>& kept, Chain& chain) {
    if (const auto difference = difference_in_form(base, description)) {
      throw Error(ErrorCode::wrong_base,
                  "a delta cannot change " + *difference + ": save the whole model");
    }
    description.base = base.version;
    std::vector<RowList> changed(sources_.size());
    std::vector<Hashes> hashes(sources_.size());
    std::int64_t count = 0;
    for (std::size_t t = 0; t < sources_.size(); ++t) {
      const files::StoredTable& before = base.tables[t];
      files::StoredTable& table = description.tables[t];
      read_rows(t, nullptr, [&](std::int64_t row, std::uint64_t hash) {
        if (before.holds(row) && hash == kept[t][before.position_of(row)]) {
          table.hash += hash;
        } else {
          changed[t].push_back(row);
        }
      });
      // For its capacity, so that a table that fills up is not copied again and again.
      if (table.stored_rows() > before.stored_rows()) kept[t].reserve(table.rows);
      if (changed[t].empty()) continue;
      require_at_most("rows in one table of a delta", std::ssize(changed[t]), max_capacity);
      add_tensors(table, std::ssize(changed[t]));
      placement_.add(row_numbers_entry(table, std::ssize(changed[t])));
      count += std::ssize(changed[t]);
    }
    // A caller who was interrupted just as the last call returned cannot tell, and makes it again.
    description.version = version_of(description);
    if (count == 0 && description.version == base.version) {
      if (const auto rows = chain.rows_if_last(path)) return *rows;
    }
    chain.prepare_to_add(path);
    written_extras_ = changed_extras(base, description);
    write_file(path, [&](std::size_t t, const files::Replacement& file) {
      if (changed[t].empty()) return;
      files::StoredTable& table = description.tables[t];
      file.write(bytes_in<std::int64_t>(changed[t]), placement_.start_of(table, "rows"));
      write_rows(t, &changed[t], file, [&](std::int64_t /*row*/, std::uint64_t hash) {
        table.hash += hashes[t].emplace_back(hash);
      });
    });
    for (std::size_t t = 0; t < sources_.size(); ++t)
      keep_hashes(kept[t], base.tables[t], description.tables[t], changed[t], hashes[t]);
    chain.add(base.version, description.version, count);
    return count;
  }

  Description description;

 private:
  void add_tensors(const files::StoredTable& table, std::int64_t rows) {
    placement_.add(weight_entry(table, rows));
    if (table.keying == files::Keying::ids) placement_.add(ids_entry(table, rows));
  }

  // The header goes last, since it holds the hashes.
  template <class WriteTable>
  void write_file(const std::string& path, WriteTable write_table) {
    for (const std::size_t i : written_extras_) placement_.add(extras_[i].entry);
    placement_.settle(description);
    sums_written_.resize(sources_.size());
    files::Replacement file(path);
    for (std::size_t t = 0; t < sources_.size(); ++t) write_table(t, file);
    for (const std::size_t i : written_extras_) write_extra(i, file);
    for (std::size_t t = 0; t < sources_.size(); ++t) require_unchanged(t);
    description.version = version_of(description);
    description.delta_hash = hash_of_delta(description, sums_written_);
    file.write(placement_.header(description), 0);
    file.commit();
  }

  void write_extra(std::size_t i, const files::Replacement& file) const {
    const auto& [entry, blob] = extras_[i];
    file.write(bytes_of_extras_[i], placement_.start_of(entry));
    if (blob_of(bytes_of_extras_[i]) == blob) return;
    throw Error(ErrorCode::invalid_argument,
                safetensors::quoted(entry.name) + " changed while it was saved: save a copy");
  }

  // If a second reading agrees with the first, the file holds the model as it was between them.
  // Whoever streams a table sees to that.
  void require_unchanged(std::size_t t) {
    if (sources_[t].is_streamed()) return;
    std::uint64_t sum = 0;
    read_rows(t, nullptr, [&](std::int64_t /*row*/, std::uint64_t hash) { sum += hash; });
    if (sum == description.tables[t].hash && sources_[t].has_same_keys()) return;
    throw Error(ErrorCode::invalid_argument,
                "table " + safetensors::quoted(description.tables[t].name) +
                    " changed while it was saved: save between steps, or save a copy");
  }

  // Over the chosen rows or else all, calls note(row, its hash) on each, and take(the count before)
  // once `piece_` holds some.
  template <class Note, class Take = void (*)(std::int64_t)>
  void read_rows(
      std::size_t t, const RowList* chosen, Note note, Take take = [](std::int64_t) {}) {
    const TableSource& source = sources_[t];
    const files::StoredTable& table = source.description();
    const std::int64_t count = chosen != nullptr ? std::ssize(*chosen) : table.stored_rows();
    RowList& rows = piece_.rows;
    for (std::int64_t done = 0; done < count; done += std::ssize(rows)) {
      rows.resize(std::min(count - done, source.rows_at_once()));
      std::iota(rows.begin(), rows.end(), done);
      rows.back() = table.row_at(rows.back());
      if (chosen != nullptr) std::copy_n(chosen->begin() + done, rows.size(), rows.begin());
      source.read(piece_);
      for (std::int64_t i = 0; i < std::ssize(rows); ++i) note(rows[i], source.hash_of(piece_, i));
      take(done);
      files::note_progress(std::ssize(piece_.bytes));
    }
  }

  template <class Note>
  void write_rows(std::size_t t, const RowList* chosen, const files::Replacement& file, Note note) {
    const TableSource& source = sources_[t];
    const files::StoredTable& table = description.tables[t];
    const auto note_and_add = [&](std::int64_t row, std::uint64_t hash) {
      note(row, hash);
      sums_written_[t] += hash;
    };
    std::optional<PiecesWriter> pieces;
    if (chosen == nullptr && pieces_entry(table))
      pieces.emplace(table, file, placement_.start_of(table, "pieces"));
    read_rows(t, chosen, note_and_add, [&](std::int64_t done) {
      source.require_finite(piece_);
      if (pieces) pieces->add(std::ssize(piece_.rows), piece_.bytes.data(), piece_.ids.data());
      file.write(piece_.bytes, placement_.start_of(table, "weight") + done * source.row_bytes());
      if (table.keying == files::Keying::ids)
        file.write(bytes_in<std::int64_t>(piece_.ids),
                   placement_.start_of(table, "ids") + done * 8);
    });
  }

  TableSource::Window window_;
  std::vector<TableSource> sources_;
  std::vector<Extra> extras_;
  std::vector<std::string_view> bytes_of_extras_;
  std::vector<std::size_t> written_extras_;
  Hashes sums_written_;  // of each table's rows in this file
  TableSource::Piece piece_;
  Placement placement_;
};

template <class Body>
auto exporting(const std::string& path, const Model& model, const Execution& execution, Body body,
               bool unused_rows = false) {
  return guarded([&] {
    return files::about_file("cannot write ", path, [&] {
      Export work(model, execution, unused_rows);
      return body(work);
    });
  });
}

}  // namespace

std::uint64_t save_rows(const std::string& path, const Model& model, bool unused_rows,
                        const Execution& execution) {
  const auto save = [&](Export& work) {
    work.save_whole(path, nullptr);
    return work.description.version;
  };
  return exporting(path, model, execution, save, unused_rows);
}

std::uint64_t save_model(const std::string& path, const Model& model, const Execution& execution) {
  return save_rows(path, model, false, execution);
}

struct ModelExporter::State {
  Description last;
  std::vector<Hashes> hashes;
  Chain chain;
};

ModelExporter::ModelExporter() = default;
ModelExporter::ModelExporter(ModelExporter&& other) noexcept = default;
ModelExporter& ModelExporter::operator=(ModelExporter&& other) noexcept = default;
ModelExporter::~ModelExporter() = default;

void ModelExporter::save(const std::string& path, const Model& model, const Execution& execution) {
  exporting(path, model, execution, [&](Export& work) {
    auto next = std::make_unique<State>();
    work.save_whole(path, &next->hashes);
    next->last = std::move(work.description);
    state_ = std::move(next);
  });
}

std::int64_t ModelExporter::save_delta(const std::string& path, const Model& model,
                                       const Execution& execution) {
  if (state_ == nullptr)
    fail(ErrorCode::wrong_base, "a delta needs a base: save the whole model first");
  return exporting(path, model, execution, [&](Export& work) {
    const std::int64_t rows = work.save_delta(path, state_->last, state_->hashes, state_->chain);
    state_->last = std::move(work.description);
    return rows;
  });
}

std::uint64_t ModelExporter::version() const noexcept {
  return state_ == nullptr ? 0 : state_->last.version;
}

}  // namespace bagjit
