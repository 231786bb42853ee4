// Writing a model file, or a delta: the same tensors, for the rows whose hashes have changed.
#include <bit>
#include <numeric>

#include "files/replace_file.hpp"
#include "model/hashes.hpp"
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

template <class T>
std::string_view bytes_of(std::span<const T> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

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

 private:
  std::array<std::vector<Entry>, 7> by_alignment_;
  std::vector<Entry> entries_;
  std::map<std::string, std::size_t> starts_;
};

class Export {
 public:
  Export(const Model& model, const Execution& execution) {
    std::vector<Table> tables;
    for (const ModelTable& each : model.tables) tables.push_back(each.table);
    features_for(std::ssize(tables), {});  // checks their number
    require_at_most("features", std::ssize(model.features), max_tables);
    with_call(execution, [&](Call& call) { CheckedTables(call.arena, tables); });
    description.features = model.features;
    for (const ModelTable& table : model.tables) {
      if (model.features.empty())
        description.features.push_back({table.name, {std::ssize(sources_)}});
      description.tables.push_back(sources_.emplace_back(table, execution).description());
    }
    if (const auto fault = files::inconsistency(description))
      throw Error(ErrorCode::invalid_argument, *fault);
  }

  // `kept` is null, or gets the hash of each row of each table.
  void save_whole(const std::string& path, std::vector<Hashes>* kept) {
    for (const files::StoredTable& table : description.tables) {
      add_tensors(table, table.rows);
      if (table.keying == files::Keying::row_map) placement_.add(row_map_entry(table));
      if (kept != nullptr) kept->emplace_back(table.rows);
    }
    write_file(path, [&](std::size_t t, const files::Replacement& file) {
      files::StoredTable& table = description.tables[t];
      if (const auto& map = sources_[t].table().row_map)
        file.write(bytes_of(*map), placement_.start_of(table, "row_map"));
      write_rows(t, nullptr, file, [&](std::int64_t row, std::uint64_t hash) {
        table.hash += hash;
        if (kept != nullptr) (*kept)[t][row] = hash;
      });
    });
  }

  std::int64_t save_delta(const std::string& path, const Description& base,
                          std::vector<Hashes>& kept) {
    if (const auto difference = difference_in_form(base, description)) {
      throw Error(ErrorCode::wrong_base,
                  "a delta cannot change " + *difference + ": save the whole model");
    }
    description.base = base.version;
    std::vector<RowList> changed(sources_.size());
    std::vector<Hashes> hashes(sources_.size());
    std::int64_t count = 0;
    for (std::size_t t = 0; t < sources_.size(); ++t) {
      read_rows(
          t, nullptr, [](auto...) {},
          [&](std::int64_t row, std::uint64_t hash) {
            if (hash != kept[t][row]) changed[t].push_back(row);
          });
      description.tables[t].hash = base.tables[t].hash;
      if (changed[t].empty()) continue;
      add_tensors(description.tables[t], std::ssize(changed[t]));
      placement_.add(row_numbers_entry(description.tables[t], std::ssize(changed[t])));
      count += std::ssize(changed[t]);
    }
    write_file(path, [&](std::size_t t, const files::Replacement& file) {
      if (changed[t].empty()) return;
      files::StoredTable& table = description.tables[t];
      file.write(bytes_of<std::int64_t>(changed[t]), placement_.start_of(table, "rows"));
      write_rows(t, &changed[t], file, [&](std::int64_t row, std::uint64_t hash) {
        table.hash += hashes[t].emplace_back(hash) - kept[t][row];
      });
    });
    for (std::size_t t = 0; t < sources_.size(); ++t) {
      for (std::size_t i = 0; i < changed[t].size(); ++i) kept[t][changed[t][i]] = hashes[t][i];
    }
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
    placement_.settle(description);
    files::Replacement file(path);
    for (std::size_t t = 0; t < sources_.size(); ++t) write_table(t, file);
    description.version = version_of(description);
    file.write(placement_.header(description), 0);
    file.commit();
  }

  // Calls take(the count before, some rows, their bytes) and note(row, its hash), over the chosen
  // rows or else all.
  template <class Take, class Note>
  void read_rows(std::size_t t, const RowList* chosen, Take take, Note note) {
    const TableSource& source = sources_[t];
    const std::int64_t count = chosen != nullptr ? std::ssize(*chosen) : source.description().rows;
    const std::int64_t size = source.row_bytes();
    RowList rows;
    for (std::int64_t done = 0; done < count; done += std::ssize(rows)) {
      rows.resize(std::min(count - done, source.rows_at_once()));
      std::iota(rows.begin(), rows.end(), done);
      if (chosen != nullptr) std::copy_n(chosen->begin() + done, rows.size(), rows.begin());
      const std::string_view bytes = source.read(rows, buffers_);
      for (std::int64_t i = 0; const std::int64_t row : rows)
        note(row, hash_row(row, source.id_of(row), advance(bytes.data(), i++ * size), size));
      take(done, rows, bytes);
    }
  }

  template <class Note>
  void write_rows(std::size_t t, const RowList* chosen, const files::Replacement& file, Note note) {
    const TableSource& source = sources_[t];
    const files::StoredTable& table = description.tables[t];
    const auto write = [&](std::int64_t done, RowList rows, std::string_view bytes) {
      file.write(bytes, placement_.start_of(table, "weight") + done * source.row_bytes());
      if (table.keying != files::Keying::ids) return;
      for (std::int64_t& row : rows) row = source.id_of(row).value_or(0);
      file.write(bytes_of<std::int64_t>(rows), placement_.start_of(table, "ids") + done * 8);
    };
    read_rows(t, chosen, write, note);
  }

  std::vector<TableSource> sources_;
  TableSource::Buffers buffers_;
  Placement placement_;
};

template <class Body>
auto exporting(const std::string& path, const Model& model, const Execution& execution, Body body) {
  return guarded([&] {
    return files::about_file("cannot write ", path, [&] {
      Export work(model, execution);
      return body(work);
    });
  });
}

}  // namespace

std::uint64_t save_model(const std::string& path, const Model& model, const Execution& execution) {
  return exporting(path, model, execution, [&](Export& work) {
    work.save_whole(path, nullptr);
    return work.description.version;
  });
}

struct ModelExporter::State {
  Description last;
  std::vector<Hashes> hashes;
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
    const std::int64_t rows = work.save_delta(path, state_->last, state_->hashes);
    state_->last = std::move(work.description);
    return rows;
  });
}

std::uint64_t ModelExporter::version() const noexcept {
  return state_ == nullptr ? 0 : state_->last.version;
}

}  // namespace bagjit
