// Model files: a trainer saves its tables and then their changes, and a server follows them.
//
// A version is a hash of a model's contents, so equal models have equal versions and equal files.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "bagjit/prepared.hpp"

namespace bagjit {

inline constexpr std::int64_t max_name_bytes = 1024;

struct ModelTable {
  std::string name;  // in UTF-8, and unlike that of any other table
  Table table{};
  // Converts or quantizes a float table as it is saved. An FP8 format gets its `fp8_scale`.
  std::optional<Format> saved_as{};
  // In place of `table.ids`: the id of each of the first rows. The other rows are not in use.
  std::optional<std::span<const std::int64_t>> ids{};
  // For a table that is whole nowhere, whose `weight` then has no data. It fills `rows`, which are
  // dense and in the weight's format, with those from `first` on. The saving thread calls it for a
  // few MiB at a time, in up to three ascending passes. Its exceptions pass through.
  std::function<void(std::int64_t first, const MutableMatrix& rows)> read_rows{};
};

struct ModelFeature {
  std::string name;
  Feature feature{};
  bool include_last_offset = false;  // for PyTorch's modules: here a Request tells its own form
  // Without pooling: it gives a row for each lookup, in an output of its own.
  bool sequence = false;
};

// Any bytes that belong to a version, by name, such as the dense layers.
using Attachments = std::map<std::string, std::string_view, std::less<>>;

// It refers to the memory of its tables, position weights and attachments.
struct Model {
  std::vector<ModelTable> tables{};
  std::vector<ModelFeature> features{};  // without any, each table has one of its name, summed
  Attachments attachments{};
};

// Replaces the file in one step, or leaves it as it was. Returns the version. It refuses a row that
// is not finite, a table that changes meanwhile, and a path that holds a delta.
BAGJIT_API std::uint64_t save_model(const std::string& path, const Model& model,
                                    const Execution& execution = {});

// Saves a model again and again. It keeps 8 bytes for each row, to tell which have changed. A call
// that fails counts for nothing.
class BAGJIT_API ModelExporter {
 public:
  ModelExporter();
  ModelExporter(ModelExporter&& other) noexcept;
  ModelExporter& operator=(ModelExporter&& other) noexcept;
  ~ModelExporter();

  void save(const std::string& path, const Model& model, const Execution& execution = {});
  // Saves what differs from the last file that either function saved, and returns its count of
  // rows. It refuses a path that holds a whole model, or a delta that this one builds on.
  std::int64_t save_delta(const std::string& path, const Model& model,
                          const Execution& execution = {});
  [[nodiscard]] std::uint64_t version() const noexcept;  // of that last file, or 0

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Each reads the whole file, and checks every hash.
enum class Loading : std::uint8_t {
  automatic = 0,   // as huge_pages
  huge_pages = 1,  // into memory of its own, so that nothing done to the file can reach the model
  mapped = 2,      // shares the file's pages with other processes; nobody may write into the file
};

class StoredModel;

// An open model file. Nothing ever writes to the file itself.
class BAGJIT_API ModelFile {
 public:
  explicit ModelFile(const std::string& path, Loading loading = Loading::automatic);
  ModelFile(ModelFile&& other) noexcept;
  ModelFile& operator=(ModelFile&& other) noexcept;
  ~ModelFile();

  // Its tables live as long as this object; its attachments, until the next delta.
  [[nodiscard]] const Model& model() const noexcept;
  [[nodiscard]] std::uint64_t version() const noexcept;

  // Applies a delta to the tables in memory. Nothing may read them meanwhile. Once `model` has been
  // called, it refuses a delta that changes an FP8 scale, a capacity or position weights, which
  // copies of a table or a feature would miss.
  void apply(const std::string& delta_path);

 private:
  std::unique_ptr<StoredModel> stored_;
};

// What a feature's indices are.
enum class KeyKind : std::uint8_t { rows = 0, hashed = 1, ids = 2 };

// A feature of a served model, and where it lies in a row of the output.
struct FeatureColumns {
  std::string name;
  std::int64_t first = 0;  // for a sequence, its position among the sequences
  std::int64_t width = 0;
  Pooling pooling = Pooling::sum;  // as it is served
  KeyKind keys = KeyKind::rows;
  std::int64_t rows = 0;  // that an index may name; for raw ids, the capacity
  bool weighted = false;  // whether it reads a request's sample weights
  bool sequence = false;
};

// Of all the runs since a model was opened.
struct FeatureCounts {
  std::int64_t ids = 0;      // that were looked up in a map: 0 unless its keys are KeyKind::ids
  std::int64_t unknown = 0;  // those of them that had no row
  std::int64_t skipped = 0;  // as in Report
};

// A version that has passed every check, and that no run has seen yet.
struct NewVersion {
  std::uint64_t version = 0;
  Attachments attachments{};            // their bytes last as long as the version's object
  bool same_attachments = false;        // as the version that is being served
  std::shared_ptr<void> previous{};     // the object of that version, if there is one
  std::shared_ptr<const void> owner{};  // of those bytes, for whoever needs them longer
};

struct ModelOptions {
  Loading loading = Loading::automatic;
  Execution execution{.threads = 1};
  // Makes the server's own object for each version, on the thread that opens or updates the model.
  // To refuse the version it throws, and the exception passes through. It must not call `update`.
  std::function<std::shared_ptr<void>(const NewVersion&)> build{};
  // In bytes, or 0 for none. Tables that do not fit stay in the file, and their hot rows in a
  // cache.
  std::int64_t memory_limit = 0;
};

// Of the lookups in tables that a memory limit leaves on disk, since the model was opened.
struct CacheCounts {
  std::int64_t hits = 0;
  std::int64_t misses = 0;
  std::int64_t bytes_read = 0;  // for those misses
  // Of the room for rows that deltas have changed. A delta that would take it past 1 is refused.
  double changed_share = 0;
};

struct ModelReport : Report {
  std::shared_ptr<void> object{};  // what `build` made for the version that answered
};

// A PreparedForward over a model file, which can change while any number of threads run it.
// Features without pooling sum their bags, unless they are sequences or no feature pools.
class BAGJIT_API PreparedModel {
 public:
  explicit PreparedModel(const std::string& path, const Signature& signature = {},
                         Loading loading = Loading::automatic,
                         const Execution& execution = {.threads = 1});
  PreparedModel(const std::string& path, const Signature& signature, const ModelOptions& options);
  PreparedModel(PreparedModel&& other) noexcept;
  PreparedModel& operator=(PreparedModel&& other) noexcept;
  ~PreparedModel();

  // It sees one version, whole, and never waits for an update.
  // A model with sequences takes a request by feature, and a [lookups, width] output for each.
  ModelReport run(const Request& request, const MutableMatrix& output,
                  std::span<const MutableMatrix> sequences = {}) const;
  // Under a memory limit, it has the disk start on the rows that this request would lack. It does
  // not wait for them.
  void prefetch(const Request& request) const;

  // As the functions of scores.hpp, on the table of one of `features()`, and on one version.
  // Queries and scores have the signature's output format. A padding row is scored as it is stored.
  ModelReport score(std::int64_t feature, const Indices& indices, const Bags& bags,
                    const Matrix& queries, const MutableVector& scores) const;
  // Not for KeyKind::ids, whose rows mean nothing outside the model.
  ModelReport score_all(std::int64_t feature, const Matrix& queries,
                        const MutableMatrix& scores) const;

  // Takes a delta, or a whole model to which a request means the same. It waits for the runs that
  // are under way, and later runs see the new version. After an error nothing has changed.
  void update(const std::string& path);

  [[nodiscard]] std::uint64_t version() const noexcept;
  // The list lasts as long as the model. An update may rewrite its `rows`, and nothing else.
  [[nodiscard]] std::span<const FeatureColumns> features() const noexcept;
  [[nodiscard]] std::vector<FeatureCounts> counts() const;  // one for each feature
  [[nodiscard]] CacheCounts cache_counts() const noexcept;
  [[nodiscard]] std::int64_t output_width() const noexcept;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace bagjit
