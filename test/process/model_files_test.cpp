// Saving and opening model files and deltas, and updates while requests run.
#include <gtest/gtest.h>
#include <sys/resource.h>

#include <csignal>
#include <numeric>
#include <thread>

#include "bagjit/bagjit.hpp"
#include "support/examples.hpp"
#include "support/folder.hpp"
#include "support/fresh_process.hpp"

namespace bagjit::test {
namespace {

constexpr std::array loadings{Loading::mapped, Loading::huge_pages};
constexpr Execution one_thread{.threads = 1};

std::vector<Format> every_format() {
  std::vector<Format> all{Format::fp32, Format::bf16, Format::fp16, Format::fp64};
  all.insert(all.end(), quantized_formats.begin(), quantized_formats.end());
  all.insert(all.end(), fp8_formats.begin(), fp8_formats.end());
  return all;
}

Ints admit(IdMap& map, const Ints& ids) {
  Ints rows(ids.size());
  map.admit(ids, rows, {}, one_thread);
  map.end_step();
  return rows;
}

// A model in training: a table for each format, and for each kind of key. Each has three features
// side by side, so that neighbours with one shape meet.
class Trained {
 public:
  static constexpr std::int64_t rows = 24;
  static constexpr std::int64_t width = 20;

  explicit Trained(bool pools = true) : pools_(pools) {
    for (const Format format : every_format()) add(name(format), format);
    add("plain", Format::fp32);
    add("hashed", Format::fp32).hashed = true;
    add("ids", Format::fp32).ids = &map_;
    add("packed ids", Format::int4).ids = &map_;
    add("pruned", Format::int8).row_map = row_map_;
    for (const Pooling pooling : {Pooling::sum, Pooling::mean, Pooling::max}) {
      for (std::int64_t t = 0; t < std::ssize(model.tables); ++t) {
        Feature feature{t, pools ? pooling : Pooling::none};
        if (pooling == Pooling::mean) feature.padding_idx = 1;
        model.features.push_back({text("feature ", model.features.size()), feature});
      }
    }
  }

  // Changes some rows of most tables, and admits some ids.
  void train() {
    for (const Array& weight : weights_) {
      for (std::int64_t left = random_.between(0, 6); left > 0; --left)
        weight.floats()[random_.between(0, rows * width - 1)] =
            static_cast<float>(random_.uniform());
    }
    Ints ids(14);
    for (std::int64_t& id : ids) id = random_.between(-20, 20);
    admit(map_, ids);
  }

  // Indices for every feature, and the offsets of their bags.
  std::pair<Ints, Ints> draw_request(std::int64_t bags) {
    Ints indices, offsets{0};
    for (const ModelFeature& named : model.features) {
      const Table& table = model.tables[named.feature.table].table;
      const bool raw = table.ids != nullptr || table.hashed;
      const std::int64_t last = table.row_map ? std::ssize(row_map_) - 1 : rows - 1;
      for (std::int64_t bag = 0; bag < bags; ++bag) {
        for (std::int64_t left = pools_ ? random_.between(0, 5) : 1; left > 0; --left)
          indices.push_back(raw ? random_.between(-20, 20) : random_.between(0, last));
        offsets.push_back(std::ssize(indices));
      }
    }
    return {indices, offsets};
  }

  Model model;

 private:
  Table& add(const std::string& name, Format format) {
    weights_.emplace_back(Format::fp32, random_values(random_, rows, width), width);
    return model.tables.emplace_back(ModelTable{name, weights_.back().matrix(), format}).table;
  }

  bool pools_;
  Random random_{1};
  Arrays weights_;
  IdMap map_{rows};
  std::vector<std::int32_t> row_map_{3, 23, -1, 0, 3, -1, 7, 8, 9, 10, 11, 12};
};

template <class Operation>
Array output_of(const Operation& operation, std::int64_t bags, const Request& request) {
  const Array output(Format::fp32, bags, operation.output_width());
  operation.run(request, output.matrix());
  return output;
}

PreparedForward forward_of(const Model& model, const Signature& signature = {}) {
  std::vector<Table> tables;
  std::vector<Feature> features;
  for (const ModelTable& each : model.tables) tables.push_back(each.table);
  for (const ModelFeature& each : model.features) features.push_back(each.feature);
  return {tables, features, signature};
}

Model model_of(const Array& table) { return {{{"table", table.matrix()}}}; }

double sum_of_all_five(const PreparedModel& served) {
  const Ints indices{0, 1, 2, 3, 4};
  return row_values(output_of(served, 1, {indices, Bags::fixed(1, 5)}))[0];
}

// From /proc/self/status, in bytes.
std::int64_t memory(const std::string& field) {
  std::ifstream status("/proc/self/status");
  std::int64_t kibibytes = -1;
  for (std::string word; kibibytes < 0 && status >> word;) {
    if (word == field + ":") status >> kibibytes;
  }
  require(kibibytes >= 0, "the system does not report ", field);
  return kibibytes << 10;
}

class ModelFiles : public testing::Test {
 protected:
  // Saves "base", and two deltas: the five rows of its table then sum to 31, 34 and 40.
  void save_chain() {
    const Array tables[]{powers_of_two(), uniform_rows(Format::fp32, {1, 5, 4, 8, 16}),
                         uniform_rows(Format::fp32, {1, 5, 4, 9, 21})};
    ModelExporter exporter;
    exporter.save(folder / "base", model_of(tables[0]));
    EXPECT_EQ(exporter.save_delta(folder / "first", model_of(tables[1])), 1);
    EXPECT_EQ(exporter.save_delta(folder / "second", model_of(tables[2])), 2);
  }

  // A copy in which one piece of text has become another of its length.
  std::string edited(const std::string& name, const std::string& from, const std::string& to) {
    std::string bytes = folder.read(name);
    require(from.size() == to.size() && bytes.find(from) != std::string::npos, name, " lacks ",
            from);
    return folder.write("edited", bytes.replace(bytes.find(from), from.size(), to));
  }

  Folder folder;
};

TEST_F(ModelFiles, EveryFormatComesBackWithTheBitsOfQuantizingInMemory) {
  // The last is written in several pieces.
  for (const auto& [rows, width] : {std::pair{0, 4}, {3, 0}, {7, 4}, {2100, 36}}) {
    Random random(rows);
    const Array floats(Format::fp32, random_values(random, rows, width), width);
    Ints indices(rows);
    std::iota(indices.begin(), indices.end(), 0);
    const Request request{indices, Bags::fixed(1, rows)};
    for (const Format format : every_format()) {
      SCOPED_TRACE(text(name(format), ", ", rows, " rows"));
      const Array packed(format, rows, width);
      Table expected = packed.matrix();
      if (format >= Format::fp8_e4m3) expected.scale = fp8_scale(floats.matrix(), format);
      if (format <= Format::fp64) convert(floats.vector(), packed.vector(), one_thread);
      if (format > Format::fp64)
        quantize_scaled(floats.matrix(), expected.scale, packed.matrix(), one_thread);

      const std::uint64_t version =
          save_model(folder / "model", {{{"t", floats.matrix(), format}}}, one_thread);
      EXPECT_EQ(save_model(folder / "packed", {{{"t", expected}}}), version);
      EXPECT_TRUE(folder.read("model") == folder.read("packed"));
      for (const Loading loading : loadings) {
        const ModelFile file(folder / "model", loading);
        const Table& table = file.model().tables.at(0).table;
        EXPECT_EQ(file.version(), version);
        EXPECT_EQ(table.scale, expected.scale);
        const auto* const bytes = static_cast<const std::byte*>(table.weight.data);
        EXPECT_TRUE(std::equal(bytes, bytes + rows * row_bytes(format, width),
                               static_cast<const std::byte*>(expected.weight.data)));
        output_of(PreparedModel(folder / "model", {}, loading), 1, request)
            .check_same_bits(output_of(PreparedForward({&expected, 1}, {}, {}), 1, request));
      }
    }
  }
}

TEST_F(ModelFiles, KeysAndFeaturesComeBack) {
  Trained trained;
  trained.train();
  for (ModelTable& table : trained.model.tables) table.saved_as.reset();
  trained.model.features[0].name = "caf\xc3\xa9 \"\n";
  save_model(folder / "model", trained.model);
  const PreparedModel served(folder / "model");
  EXPECT_EQ(served.features()[0].name, trained.model.features[0].name);
  EXPECT_EQ(served.features()[2].first, 2 * Trained::width);
  EXPECT_EQ(served.features()[2].width, Trained::width);
  const auto [indices, offsets] = trained.draw_request(9);
  const Request request{indices, Bags::offsets(offsets)};
  output_of(served, 9, request).check_same_bits(output_of(forward_of(trained.model), 9, request));
}

TEST_F(ModelFiles, BasePlusDeltasEqualAFreshExportByteForByte) {
  for (const Loading loading : loadings) {
    Trained trained;
    ModelExporter exporter;
    exporter.save(folder / "base", trained.model);
    const std::string base = folder.read("base");
    ModelFile file(folder / "base", loading);
    PreparedModel served(folder / "base", {}, loading);
    for (int round = 0; round < 8; ++round) {
      if (round != 3) trained.train();
      // Doubling an FP8 table changes its scale, and none of its bytes.
      for (const ModelTable& each : trained.model.tables) {
        auto* const values = static_cast<float*>(const_cast<void*>(each.table.weight.data));
        if (round != 3 || each.saved_as < Format::fp8_e4m3) continue;
        for (float& value : std::span(values, Trained::rows * Trained::width)) value *= 2;
      }
      EXPECT_EQ(exporter.save_delta(folder / "delta", trained.model) == 0, round == 3);
      EXPECT_LT(folder.read("delta").size(), base.size());
      file.apply(folder / "delta");
      served.update(folder / "delta");

      const std::uint64_t version = save_model(folder / "fresh", trained.model);
      save_model(folder / "followed", file.model());
      EXPECT_TRUE(folder.read("fresh") == folder.read("followed")) << round;
      EXPECT_EQ(std::tuple(exporter.version(), file.version(), served.version()),
                std::tuple(version, version, version));
      const auto [indices, offsets] = trained.draw_request(9);
      const Request request{indices, Bags::offsets(offsets)};
      output_of(served, 9, request)
          .check_same_bits(output_of(PreparedModel(folder / "fresh"), 9, request));
    }
    EXPECT_TRUE(folder.read("base") == base);
  }
}

TEST_F(ModelFiles, AnUpdateThatDoesNotFitIsRefusedAndChangesNothing) {
  save_chain();
  save_model(folder / "other", model_of(uniform_rows(Format::fp16, {1, 1, 1, 1, 1})));
  save_model(folder / "narrow", model_of(uniform_rows(Format::fp32, {1, 2, 4, 8, 16}, 3)));
  PreparedModel served(folder / "base");
  const auto check = [&](const std::string& path, ErrorCode code, const char* phrase) {
    const std::pair before(served.version(), sum_of_all_five(served));
    check_refused(code, {path, phrase}, [&] { served.update(path); });
    EXPECT_EQ(std::pair(served.version(), sum_of_all_five(served)), before);
  };
  check(folder / "second", ErrorCode::wrong_base, "out of order");
  check(folder / "narrow", ErrorCode::wrong_base, "features differ");
  check(folder / "missing", ErrorCode::file_system, "No such file");
  served.update(folder / "first");
  EXPECT_EQ(sum_of_all_five(served), 34);
  check(folder / "first", ErrorCode::wrong_base, "applied already");

  std::string damaged = folder.read("second");
  damaged.back() ^= 1;
  check(folder.write("damaged", damaged), ErrorCode::bad_file, "damaged");
  check(folder.write("short", damaged.substr(0, damaged.size() - 1)), ErrorCode::bad_file,
        "truncated");
  const auto row_numbers = [](const Ints& rows) {
    return std::string(reinterpret_cast<const char*>(rows.data()), 8 * rows.size());
  };
  for (const Ints& rows : {Ints{4, 3}, Ints{3, 3}, Ints{3, 5}, Ints{-1, 4}})
    check(edited("second", row_numbers({3, 4}), row_numbers(rows)), ErrorCode::bad_file, "ascend");
  check(edited("second", "sum", "max"), ErrorCode::bad_file, "changes the features");
  served.update(folder / "second");
  EXPECT_EQ(sum_of_all_five(served), 40);

  served.update(folder / "other");
  EXPECT_EQ(sum_of_all_five(served), 5);
  check(folder / "first", ErrorCode::wrong_base, "another base");
}

TEST_F(ModelFiles, ADamagedFileNamesItsCause) {
  save_chain();
  const auto check = [](const std::string& path, const char* phrase, Loading loading = {}) {
    check_refused(ErrorCode::bad_file, {path, phrase}, [&] { ModelFile(path, loading); });
    check_refused(ErrorCode::bad_file, {path, phrase}, [&] { PreparedModel(path, {}, loading); });
  };
  std::string bytes = folder.read("base");
  for (std::size_t size = 0; size < bytes.size(); size += 7)
    check(folder.write("short", bytes.substr(0, size)), "truncated", loadings[size % 2]);
  check(folder.write("long", bytes + "xy"), "belong to no tensor");
  check(folder.write("text", "userId,movieId,rating\n"), "not safetensors");
  check(folder / "first", "it is a delta");
  check(edited("base", "bagjit.model", "others.model"), "not saved as a bagjit model");
  check(edited("base", R"(format_version\":1)", R"(format_version\":2)"), "reads up to 1");
  check(edited("base", "fp32", "fp33"), "not \"fp33\"");
  check(edited("base", "fp32", "bf16"), "its description needs");
  check(edited("base", R"(rows\":5)", R"(rows\":6)"), "its description needs");
  check(edited("base", R"(table\":0)", R"(table\":1)"), "no such table");
  check(edited("base", "table.weight", "table.height"), "is missing");
  check(edited("base", "pooling", "cooling"), "lacks pooling");
  check(edited("base", "sum", "max"), "the header was changed");
  bytes.back() ^= 1;
  check(folder.write("flipped", bytes), "do not match their hash", Loading::huge_pages);
  check_refused(ErrorCode::file_system, {"directory"}, [&] { ModelFile(folder / "."); });
  std::string accents;
  while (accents.size() < 200) accents += "\xc3\xa9";
  check_refused(ErrorCode::file_system, {"...\xc3\xa9", "No such file"},
                [&] { ModelFile(folder / (accents + "x")); });
  check_refused(ErrorCode::bad_file, {"not a delta"},
                [&] { ModelFile(folder / "base").apply(folder / "base"); });
}

TEST_F(ModelFiles, AModelThatCannotBeSavedIsRefusedAndCountsForNothing) {
  const Array table = powers_of_two();
  const ModelTable named{"t", table.matrix()};
  const auto check = [&](ErrorCode code, const char* phrase, const Model& model) {
    check_refused(code, {phrase}, [&] { save_model(folder / "model", model); });
  };
  using enum ErrorCode;
  check(invalid_argument, "table", {});
  check(invalid_argument, "the same name", {{named, named}});
  check(invalid_argument, "UTF-8", {{{"\xff", table.matrix()}}});
  check(invalid_argument, "1024 bytes", {{{std::string(1025, 'x'), table.matrix()}}});
  check(invalid_argument, "no such table", {{named}, {{"f", {.table = 1}}}});
  check(invalid_argument, "padding_idx", {{named}, {{"f", {.padding_idx = 5}}}});
  check(invalid_argument, "width", {{{"t", table.matrix(), Format::int4}}});
  const Array broken = uniform_rows(Format::fp32, {1, 2, NAN, 8, 16});
  check(unrepresentable, "row 2", {{{"t", broken.matrix(), Format::int8}}});
  EXPECT_EQ(folder.count_files(), 0);

  ModelExporter exporter;
  check_refused(wrong_base, {"needs a base"},
                [&] { exporter.save_delta(folder / "d", {{named}}); });
  exporter.save(folder / "base", {{named}});
  table.floats()[0] = 3;
  check_refused(wrong_base, {"format"}, [&] {
    exporter.save_delta(folder / "delta", {{{"t", table.matrix(), Format::bf16}}});
  });
  check_refused(file_system, {"No such file"},
                [&] { exporter.save_delta(folder / "no/delta", {{named}}); });
  EXPECT_EQ(exporter.save_delta(folder / "delta", {{named}}), 1);
  ModelFile(folder / "base").apply(folder / "delta");
}

// A limit on the size of files stops the save in its middle, with an error or with a signal.
TEST_F(ModelFiles, AFullDiskOrAKillDuringASaveLeavesTheEarlierFile) {
  save_model(folder / "model", model_of(powers_of_two()));
  const std::string earlier = folder.read("model");
  const Array large = uniform_rows(Format::fp32, Values(1000, 1));
  for (const bool killed : {false, true}) {
    const pid_t child = fork();
    if (child == 0) {
      const rlimit limit{50'000, 50'000};
      setrlimit(RLIMIT_FSIZE, &limit);
      std::signal(SIGXFSZ, killed ? +[](int) { raise(SIGKILL); } : SIG_IGN);
      run_and_exit([&] {
        check_refused(ErrorCode::file_system, {"cannot write", "too large"},
                      [&] { save_model(folder / "model", model_of(large), one_thread); });
        _exit(0);
      });
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, killed ? SIGKILL : 0);
    EXPECT_TRUE(folder.read("model") == earlier);
    EXPECT_EQ(folder.count_files(), killed ? 2 : 1);
  }
  const PreparedModel served(folder / "model");
  save_model(folder / "model", model_of(large), one_thread);
  EXPECT_EQ(folder.count_files(), 1);
  EXPECT_EQ(sum_of_all_five(served), 31);
  EXPECT_EQ(sum_of_all_five(PreparedModel(folder / "model")), 5);
}

TEST_F(ModelFiles, SavingCopiesNoTableAndAMappedOneStaysInTheFilesPages) {
  if (sanitized) GTEST_SKIP() << "a sanitizer has memory of its own";
  in_fresh_process([] {
    const Folder own;
    constexpr std::int64_t rows = 1 << 16, width = 256, little = 8 << 20;  // of 64 MiB
    const std::vector<float> values(rows * width, 1);
    const Matrix table(values.data(), rows, width);
    const std::int64_t peak = memory("VmHWM");
    ModelExporter().save(own / "model", {{{"t", table}}});
    save_model(own / "packed", {{{"t", table, Format::int8}}}, one_thread);
    require(memory("VmHWM") - peak < little, "saving took ", memory("VmHWM") - peak, " bytes");

    const std::int64_t shared = memory("RssFile") + memory("RssShmem");
    const std::int64_t private_bytes = memory("RssAnon");
    const PreparedModel served(own / "model");
    require(memory("RssFile") + memory("RssShmem") - shared < little, "opening read the table");
    Ints indices(rows);
    std::iota(indices.begin(), indices.end(), 0);
    require(output_of(served, 1, {indices, Bags::fixed(1, rows)}).at(0, 0) == rows, "a wrong sum");
    require(memory("RssAnon") - private_bytes < little, "the table was copied");
  });
}

// Holds one run in its middle. An update must wait for that run, so it stays in its own middle too.
class Gate : public Executor {
 public:
  [[nodiscard]] int workers() const override { return 2; }
  void parallel_for(std::int64_t count, Task task, void* context) override {
    if (State armed = State::armed; state_.compare_exchange_strong(armed, State::holding)) {
      while (state_ != State::open) std::this_thread::yield();
    }
    for (std::int64_t i = 0; i < count; ++i) task(context, i);
  }

  // Calls `meanwhile` once new runs see the update, and before the tables are rewritten.
  void update(PreparedModel& served, const std::string& path, const std::function<void()>& long_run,
              const std::function<void()>& meanwhile) {
    const std::uint64_t before = served.version();
    std::atomic<bool> finished = false;
    const auto then_open = [&](const std::function<void()>& body) {
      const std::shared_ptr<void> opens(nullptr, [&](void*) { state_ = State::open; });
      body();
    };
    const auto wait_while = [&](const auto& waits) {
      while (state_ != State::open && waits()) std::this_thread::yield();
      require(state_ != State::open, "the long run or the update ended early");
    };
    state_ = State::armed;
    run_together(3, [&](int thread) {
      then_open([&] {
        if (thread == 0) return long_run();
        wait_while([&] { return state_ == State::armed; });
        if (thread == 1) {
          served.update(path);
          finished = true;
          return;
        }
        wait_while([&] { return served.version() == before; });
        meanwhile();
        require(!finished, "the update did not wait for an earlier run");
      });
    });
  }

 private:
  enum class State : std::uint8_t { open, armed, holding };
  std::atomic<State> state_ = State::open;
};

using LiveUpdates = ModelFiles;

TEST_F(LiveUpdates, AnEarlierRunSeesTheOldVersionAndLaterOnesTheNewWithoutWaiting) {
  for (const bool pools : {true, false}) {
    for (const Isa isa : supported_isas()) {
      Trained trained(pools);
      ModelExporter exporter;
      exporter.save(folder / "fresh", trained.model);
      Gate gate;
      PreparedModel served(folder / "fresh", {}, {}, {.executor = &gate, .isa = isa});
      const auto checker = [&](std::int64_t bags) {
        const auto [indices, offsets] = trained.draw_request(bags);
        const auto request = [pools](const Ints& indices, const Ints& offsets) {
          return Request{indices, pools ? Bags::offsets(offsets) : Bags{}};
        };
        const Array right =
            output_of(PreparedModel(folder / "fresh"), bags, request(indices, offsets));
        return [=, &served, indices = indices, offsets = offsets] {
          output_of(served, bags, request(indices, offsets)).check_same_bits(right);
        };
      };
      for (int round = 0; round < 4; ++round) {
        const std::function<void()> check_old = checker(300);
        trained.train();
        exporter.save_delta(folder / "delta", trained.model);
        save_model(folder / "fresh", trained.model);
        const std::array checks{checker(1), checker(9), checker(300)};
        const auto check_new = [&] {
          for (const auto& check : checks) check();
        };
        gate.update(served, folder / (round == 2 ? "fresh" : "delta"), check_old, check_new);
        check_new();
      }
    }
  }
}

// During an update, a changed table's lookups are addresses, and its neighbour's are still rows.
TEST_F(LiveUpdates, ABadRequestDuringAnUpdateIsRefusedAsAtAnyOtherTime) {
  const Array changed = powers_of_two();
  const Array still = powers_of_two();
  Model model{{{"changed", changed.matrix()}, {"hashed", still.matrix()}}};
  model.tables[1].table.hashed = true;
  for (const bool skips : {false, true}) {
    ModelExporter exporter;
    exporter.save(folder / "base", model);
    for (float& value : changed.floats().first(example_width)) value += 2;
    exporter.save_delta(folder / "delta", model);
    Gate gate;
    PreparedModel served(folder / "base", {.skip_bad_indices = skips}, {}, {.executor = &gate});
    const Ints many(400'000, 1);
    const auto long_run = [&] { output_of(served, 1000, {many, Bags::fixed(2000, 200)}); };
    gate.update(served, folder / "delta", long_run, [&] {
      const Array output(Format::fp32, 2, 2 * example_width);
      const Ints indices{0, 1, 2, 3}, strays_into_the_next_feature{0, 4, 2, 3, 4};
      check_refused(ErrorCode::invalid_argument, {"offsets[2] = 2"}, [&] {
        served.run({indices, Bags::offsets(strays_into_the_next_feature)}, output.matrix());
      });
      for (const std::int64_t bad : Ints{5, -1, -2, std::int64_t{1} << 40}) {
        const Ints with_bad{0, bad, 2, 3};
        const auto run = [&] { return served.run({with_bad, Bags::fixed(4, 1)}, output.matrix()); };
        if (!skips) check_refused(ErrorCode::bad_index, {text("indices[1] = ", bad)}, run);
        if (skips) require(run().skipped == 1 && output.at(1, 0) == 0, bad, " was not skipped");
      }
    });
  }
}

// Four versions in a ring. In version v, every value of row or id k is 10 k + v + 1. The table with
// a map has only some of the ids, and each version gives them other rows.
class Ring {
 public:
  static constexpr int versions = 4;
  static constexpr std::int64_t keys = 48;
  static constexpr std::int64_t width = 160;

  explicit Ring(const Folder& folder) : folder_(folder) {
    ModelExporter exporter;
    for (int v = 0; v <= versions; ++v) {
      IdMap map(keys / 2);
      Ints ids;
      Values by_row, by_id;
      for (std::int64_t k = 0; k < keys; ++k) {
        by_row.push_back(value(k, v % versions));
        if (const std::int64_t id = (k + 7 * v % (7 * versions)) % keys; has_row(id, v % versions))
          by_id.push_back(value(ids.emplace_back(id), v % versions));
      }
      admit(map, ids);
      const Array tables[]{uniform_rows(Format::fp32, by_row, width),
                           uniform_rows(Format::fp32, by_id, width)};
      Model model{{{"rows", tables[0].matrix()}, {"ids", tables[1].matrix()}}};
      model.tables[1].table.ids = &map;
      if (v == 0) exporter.save(base(), model);
      if (v != 0) exporter.save_delta(folder / text(v), model);
    }
    for (std::int64_t i = 0; i < 2 * keys; ++i) indices_.push_back(i % keys);
  }

  [[nodiscard]] std::string base() const { return folder_ / "base"; }
  // The n-th update, from 1. One in twelve is a whole model.
  [[nodiscard]] std::string update(int n) const {
    return n % 12 == 0 ? base() : folder_ / text((n - 1) % versions + 1);
  }

  // Looks every key up, and returns the version that it saw. Throws if that was not one, whole.
  template <class Operation>
  int read(const Operation& operation) const {
    std::vector<float> output(keys * 2 * width);
    operation.run({indices_, Bags::fixed(2 * keys, 1)}, {output.data(), keys, 2 * width});
    const int version = static_cast<int>(output[0]) - 1;
    for (std::int64_t i = 0; i < 2 * keys; ++i) {
      const float* const row = &output[i * width];
      if (std::memcmp(row, row + 1, 4 * (width - 1)) != 0) throw Mismatch("a row is torn");
      const bool stored = i % 2 == 0 || has_row(i / 2, version);
      if (row[0] != (stored ? value(i / 2, version) : 0)) throw Mismatch("versions are mixed");
    }
    return version;
  }

 private:
  static double value(std::int64_t key, int version) { return 10.0 * key + version + 1; }
  static bool has_row(std::int64_t id, int version) { return (id + 5 * version) % keys < keys / 2; }

  const Folder& folder_;
  Ints indices_;
};

// Runs `write` while a thread for each core calls `read`. `write` may wait for one more read.
void with_readers(const std::function<void()>& read,
                  const std::function<void(const std::function<void()>& await_read)>& write) {
  std::atomic<bool> stop = false;
  std::atomic<std::int64_t> reads = 0;
  const int readers = static_cast<int>(std::max(2U, std::thread::hardware_concurrency()));
  run_together(readers + 1, [&](int thread) {
    const std::shared_ptr<void> stops(nullptr, [&](void*) { stop = true; });
    if (thread == readers) {
      return write([&] {
        for (const std::int64_t before = reads; !stop && reads <= before + readers;)
          std::this_thread::yield();
      });
    }
    for (; !stop; ++reads) read();
  });
}

TEST_F(LiveUpdates, NoRequestSeesATornRowOrHalfOfAnUpdate) {
  const Ring ring(folder);
  for (const Loading loading : loadings) {
    PreparedModel served(ring.base(), {}, loading);
    std::atomic<int> seen = 0;
    with_readers([&] { seen |= 1 << ring.read(served); },
                 [&](const auto& await_read) {
                   for (int n = 1; n <= case_count(200); ++n) {
                     served.update(ring.update(n));
                     require(ring.read(served) == n % Ring::versions, "a later run is behind");
                     if (n <= Ring::versions) await_read();
                   }
                 });
    EXPECT_EQ(seen, (1 << Ring::versions) - 1);
  }
}

// The same readers, under a writer that takes no care: it rewrites a row in place.
TEST_F(LiveUpdates, ThatCheckNoticesAPlantedTear) {
  if (thread_sanitized && default_isa() == Isa::portable) GTEST_SKIP() << "the race is on purpose";
  const Ring ring(folder);
  for (const auto& [columns, fault] :
       {std::pair{Ring::width / 2, "a row is torn"}, {Ring::width, "versions are mixed"}}) {
    const ModelFile file(ring.base());
    const PreparedForward unguarded = forward_of(file.model());
    auto* const table =
        static_cast<float*>(const_cast<void*>(file.model().tables[0].table.weight.data));
    const std::span rewritten(table + 5 * Ring::width, columns);
    EXPECT_THROW(with_readers([&] { ring.read(unguarded); },
                              [&](const auto& await_read) {
                                await_read();
                                for (float& value : rewritten) value += 1;
                                await_read();
                              }),
                 Mismatch);
    try {
      ring.read(unguarded);
      ADD_FAILURE() << "it passed";
    } catch (const Mismatch& mismatch) {
      EXPECT_STREQ(mismatch.what(), fault);
    }
  }
}

TEST_F(LiveUpdates, MemoryStaysBounded) {
  if (sanitized) GTEST_SKIP() << "a sanitizer keeps freed memory";
  const Ring ring(folder);
  PreparedModel served(ring.base());
  const auto after_updates = [&](int count) {
    for (int n = 1; n <= count; ++n) served.update(ring.update(n));
    return memory("VmSize");
  };
  const std::int64_t warm = after_updates(120);
  EXPECT_LT(after_updates(2400) - warm, 1 << 20);  // their files have over 100 MiB
}

TEST_F(LiveUpdates, AChildForkedAmongThemHasAWholeModelOfItsOwn) {
  if (sanitized) GTEST_SKIP() << "a sanitizer's allocator may be locked at the fork";
  const Ring ring(folder);
  PreparedModel served(ring.base());
  std::atomic<bool> stop = false;
  run_together(3, [&](int thread) {
    const std::shared_ptr<void> stops(nullptr, [&](void*) { stop = true; });
    for (int n = 1; thread == 0 && !stop; ++n) served.update(ring.update(n));
    while (thread == 1 && !stop) ring.read(served);
    const auto go_on = [&] {
      const int version = ring.read(served);
      served.update(ring.update(version + 1));
      require(ring.read(served) == (version + 1) % Ring::versions, "the child did not update");
    };
    for (int forks = 0; thread == 2 && forks < 20; ++forks) check_forked(go_on, [] {});
  });
}

// Id k is admitted k-th, and so gets row k modulo the capacity, but for those that every step uses.
TEST(IdMapAmongThreads, FindsDuringInsertsAndEvictionsGiveAnIdsOwnRowOrNone) {
  constexpr std::int64_t kept = 40, passing = 24, batch = 8;
  IdMap map(kept + passing);
  Ints ids(kept + batch);
  std::iota(ids.begin(), ids.end(), 0);
  admit(map, ids);
  std::atomic<std::int64_t> newest = kept + batch;
  const auto read = [&] {
    Ints wanted(kept + 2 * passing), rows(wanted.size());
    std::iota(wanted.begin(), wanted.begin() + kept, 0);
    std::iota(wanted.begin() + kept, wanted.end(), std::max(kept, newest - passing));
    map.find(wanted, rows, {}, one_thread);
    for (std::size_t i = 0; i < rows.size(); ++i) {
      const std::int64_t id = wanted[i];
      const bool right =
          id < kept ? rows[i] == id : rows[i] == no_row || rows[i] == kept + (id - kept) % passing;
      if (!right) throw Mismatch(text("id ", id, " has row ", rows[i]));
    }
  };
  with_readers(read, [&](const auto& await_read) {
    for (int step = 0; step < case_count(40'000); ++step) {
      if (step % 4000 == 0) await_read();
      std::iota(ids.begin() + kept, ids.end(), newest.fetch_add(batch));
      admit(map, ids);
    }
  });
  EXPECT_EQ(map.counts().evictions, newest - kept - passing);
}

}  // namespace
}  // namespace bagjit::test
