// Damaged model files, deltas and id states are refused and change nothing, or else they work.
#include <fuzzer/FuzzedDataProvider.h>
#include <sys/mman.h>

#include <cstdlib>
#include <fstream>
#include <sstream>

#include "bagjit/bagjit.hpp"
#include "files/mapped_file.hpp"
#include "model/hashes.hpp"

namespace bagjit {
namespace {

using Ints = std::vector<std::int64_t>;

constexpr Execution portable{.threads = 1, .isa = Isa::portable};

void require(bool holds) {
  if (!holds) std::abort();
}

template <class Body>
bool succeeds(Body body) try {
  body();
  return true;
} catch (const Error& error) {
  require(error.code() != ErrorCode::internal);
  return false;
}

class MemoryFile {
 public:
  explicit MemoryFile(const std::string& bytes) : file_(memfd_create("model", 0)) {
    require(write(file_, bytes.data(), bytes.size()) == std::ssize(bytes));
  }
  [[nodiscard]] std::string path() const { return "/proc/self/fd/" + std::to_string(file_); }

 private:
  files::Descriptor file_;
};

void admit(IdMap& map, const Ints& ids) {
  Ints rows(ids.size());
  map.admit(ids, rows, {}, portable);
  map.end_step();
}

// A sound model with every kind of key, and a delta in which ids come, go and move. One table
// loses an id, and one gets another capacity.
struct Originals {
  Originals() {
    std::vector<float> values{1, 2, 3, 4, 5, 6, 7, 8};
    const std::vector<std::int32_t> row_map{3, -1, 0};
    const Matrix weight(values.data(), 4, 2);
    Model model{{{"a", weight, Format::fp8_e4m3},
                 {"b", {weight, row_map}, Format::int4},
                 {"c", weight},
                 {"d", weight}}};
    IdMap map(4);
    model.tables[2].table.hashed = true;
    model.tables[3].table.ids = &map;
    const Ints ids{1, 0, 2};
    std::vector<float> positions{1, 2};
    for (const char* name : {"e", "f"}) {
      model.tables.push_back({.name = name, .table = weight, .ids = std::span(ids).first(2)});
      model.tables.back().table.default_row = true;
    }
    for (const ModelTable& table : model.tables)
      model.features.push_back({table.name, {std::ssize(model.features)}});
    model.features[0].feature.position_weights = positions;
    model.features.push_back({.name = "g", .feature = {4, Pooling::none}, .sequence = true});
    model.attachments = {{"kept", "123"}, {"mlp", "45"}};
    std::string path = "/tmp/bagjit-fuzz-XXXXXX";
    close(mkstemp(path.data()));
    const auto saved = [&] { return (std::ostringstream() << std::ifstream(path).rdbuf()).str(); };
    ModelExporter exporter;
    admit(map, {0, 1, 2});
    exporter.save(path, model, portable);
    base = saved();
    unlink(path.c_str());
    admit(map, {3, 4});
    admit(map, {0});
    values[0] = positions[0] = 7;
    model.attachments["mlp"] = "678";
    model.tables[4].ids = std::span(ids).last(1);
    model.tables[5].table.weight.rows = 3;
    exporter.save_delta(path, model, portable);
    delta = saved();
    unlink(path.c_str());
    PreparedModel(MemoryFile(base).path()).update(MemoryFile(delta).path());  // throws unless sound
  }

  std::string base;
  std::string delta;
};

// Gives a changed header its true version, so that it is not refused for that alone.
void reseal(std::string& bytes) {
  succeeds([&] {
    const auto description =
        files::from_metadata(safetensors::parse(std::as_bytes(std::span(bytes))).metadata);
    const std::size_t place = bytes.find(files::hexadecimal(description.version));
    if (place != std::string::npos)
      bytes.replace(place, 16, files::hexadecimal(version_of(description)));
  });
}

std::string damaged(std::string bytes, FuzzedDataProvider& choices) {
  for (int edits = choices.ConsumeIntegralInRange(0, 3); edits > 0; --edits) {
    const auto place = choices.ConsumeIntegralInRange<std::size_t>(0, bytes.size() - 1);
    const std::size_t digit = bytes.find_first_of("0123456789", place);
    if (choices.ConsumeBool() && digit != std::string::npos) {
      bytes[digit] = choices.ConsumeIntegralInRange('0', '9');
    } else {
      bytes[place] = choices.ConsumeIntegral<char>();
    }
  }
  reseal(bytes);
  return bytes;
}

// The output's bytes, or none if an index is bad.
std::string output_of(const PreparedModel& model) {
  const Ints indices{0, 1, 2};
  const std::vector<FeatureInput> inputs(model.features().size(), {indices, Bags::fixed(3, 1)});
  std::int64_t width = 0;
  for (const FeatureColumns& feature : model.features()) width += feature.width;
  std::string output(12 * width, 0);
  std::vector<MutableMatrix> sequences;
  for (width = model.output_width(); const FeatureColumns& feature : model.features()) {
    if (!feature.sequence) continue;
    sequences.emplace_back(&output[12 * width], Format::fp32, 3, feature.width);
    width += feature.width;
  }
  const auto run = [&] {
    model.run({.by_feature = inputs}, {output.data(), Format::fp32, 3, model.output_width()},
              sequences);
  };
  return succeeds(run) ? output : "";
}

void serve(const std::string& base, const std::string& update, Loading loading) {
  std::optional<PreparedModel> model;
  if (!succeeds([&] { model.emplace(MemoryFile(base).path(), Signature{}, loading, portable); }))
    return;
  const std::pair before(model->version(), output_of(*model));
  const bool updated = succeeds([&] { model->update(MemoryFile(update).path()); });
  const std::pair after(model->version(), output_of(*model));
  require(updated || after == before);
}

void load_ids(FuzzedDataProvider& choices) {
  IdMap map(4, {.after = 2});
  admit(map, {7, 7, 8, 8, 9});
  Ints state(map.state_size());
  map.save(state);
  while (choices.remaining_bytes() != 0) {
    std::int64_t& value = state[choices.ConsumeIntegralInRange<std::size_t>(0, state.size() - 1)];
    value = choices.ConsumeBool() ? choices.ConsumeIntegral<std::int64_t>()
                                  : choices.ConsumeIntegralInRange(-1, 9);
  }
  if (!succeeds([&] { map = IdMap::load(state); })) return;
  map.end_step();
  for (std::int64_t id = 0; id < 12; ++id) admit(map, {id, id});
  const Ints ids(map.ids().begin(), map.ids().end());
  Ints rows(ids.size());
  map.find(ids, rows, {}, portable);
  for (std::int64_t row = 0; row < std::ssize(rows); ++row) require(rows[row] == row);
}

void fuzz(FuzzedDataProvider choices) {
  static const Originals originals;
  const auto loading = choices.ConsumeBool() ? Loading::mapped : Loading::automatic;
  switch (choices.ConsumeIntegralInRange(0, 3)) {
    case 0:
      return serve(originals.base, damaged(originals.delta, choices), loading);
    case 1:
      return serve(damaged(originals.base, choices), originals.delta, loading);
    case 2:
      return serve(originals.base, damaged(originals.base, choices), loading);
    default:
      return load_ids(choices);
  }
}

}  // namespace
}  // namespace bagjit

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  bagjit::fuzz({data, size});
  return 0;
}
