// Model files: a trainer saves its tables and then their changes, and a server follows them.
//
// A version is a hash of a model's contents, so equal models have equal versions and equal files.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "bagjit/prepared.hpp"

namespace bagjit {

inline constexpr std::int64_t max_name_bytes = 1024;

struct ModelTable {
  std::string name;  // in UTF-8, and unlike that of any other table
  Table table{};
  // Converts or quantizes a float table as it is saved. An FP8 format gets its `fp8_scale`.
  std::optional<Format> saved_as{};
};

struct ModelFeature {
  std::string name;
  Feature feature{};
  bool include_last_offset = false;  // for PyTorch's modules: here a Request tells its own form
};

// It refers to its tables' memory.
struct Model {
  std::vector<ModelTable> tables{};
  std::vector<ModelFeature> features{};  // without any, each table has one of its name, summed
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
  // Saves the rows that differ from the last file that either function saved. Returns their count.
  // It refuses a path that holds a whole model, or a delta that this one builds on.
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

  // Its tables live as long as this object.
  [[nodiscard]] const Model& model() const noexcept;
  [[nodiscard]] std::uint64_t version() const noexcept;

  // Applies a delta to the tables in memory. Nothing may read them meanwhile. Once `model` has been
  // called, it refuses a delta that changes an FP8 scale, which copies of a table would miss.
  void apply(const std::string& delta_path);

 private:
  std::unique_ptr<StoredModel> stored_;
};

// Where a feature lies in a row of the output.
struct FeatureColumns {
  std::string name;
  std::int64_t first = 0;
  std::int64_t width = 0;
};

// A PreparedForward over a model file, which can change while any number of threads run it.
// Features without pooling sum their bags, unless no feature of the model pools.
class BAGJIT_API PreparedModel {
 public:
  explicit PreparedModel(const std::string& path, const Signature& signature = {},
                         Loading loading = Loading::automatic,
                         const Execution& execution = {.threads = 1});
  PreparedModel(PreparedModel&& other) noexcept;
  PreparedModel& operator=(PreparedModel&& other) noexcept;
  ~PreparedModel();

  // It sees one version, whole, and never waits for an update.
  Report run(const Request& request, const MutableMatrix& output) const;

  // Takes a delta, or a whole model to which a request means the same. It waits for the runs that
  // are under way, and later runs see the new version. After an error nothing has changed.
  void update(const std::string& path);

  [[nodiscard]] std::uint64_t version() const noexcept;
  [[nodiscard]] std::span<const FeatureColumns> features() const noexcept;
  [[nodiscard]] std::int64_t output_width() const noexcept;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace bagjit
