// The model and the folder that the tests of model files and of live updates share.
#pragma once

#include <gtest/gtest.h>

#include <atomic>
#include <numeric>
#include <thread>

#include "bagjit/bagjit.hpp"
#include "support/examples.hpp"
#include "support/folder.hpp"
#include "support/fresh_process.hpp"

namespace bagjit::test {

inline constexpr std::array loadings{Loading{}, Loading::mapped};
inline constexpr Execution one_thread{.threads = 1};

inline std::vector<Format> every_format() {
  std::vector<Format> all{Format::fp32, Format::bf16, Format::fp16, Format::fp64};
  all.insert(all.end(), quantized_formats.begin(), quantized_formats.end());
  all.insert(all.end(), fp8_formats.begin(), fp8_formats.end());
  return all;
}

inline Ints admit(IdMap& map, const Ints& ids) {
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

inline PreparedForward forward_of(const Model& model, const Signature& signature = {}) {
  std::vector<Table> tables;
  std::vector<Feature> features;
  for (const ModelTable& each : model.tables) tables.push_back(each.table);
  for (const ModelFeature& each : model.features) features.push_back(each.feature);
  return {tables, features, signature};
}

inline Model model_of(const Array& table) { return {{{"table", table.matrix()}}}; }

inline double sum_of_all_five(const PreparedModel& served) {
  const Ints indices{0, 1, 2, 3, 4};
  return row_values(output_of(served, 1, {indices, Bags::fixed(1, 5)}))[0];
}

// From /proc/self/status, in bytes.
inline std::int64_t memory(const std::string& field) {
  std::ifstream status("/proc/self/status");
  std::int64_t kibibytes = -1;
  for (std::string word; kibibytes < 0 && status >> word;) {
    if (word == field + ":") status >> kibibytes;
  }
  require(kibibytes >= 0, "the system does not report ", field);
  return kibibytes << 10;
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

}  // namespace bagjit::test
