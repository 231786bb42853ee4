// Tables with ids in model files: only their used rows are saved, and deltas follow their size.
#include <map>

#include "models.hpp"
#include "support/fresh_process.hpp"

namespace bagjit::test {
namespace {

// A table whose ids come, go and move, and whose capacity changes. Unused rows hold NaNs.
class Drifting {
 public:
  static constexpr std::int64_t width = 40, most_ids = 300;

  Drifting(int seed, bool has_default) : random_(seed), has_default_(has_default) {}

  void drift() {
    if (random_.between(0, 2) == 0) capacity_ = random_.between(2, 200);
    const std::int64_t room = capacity_ - (has_default_ ? 1 : 0);
    const auto wanted = random_.pick<std::int64_t>(
        {0, room, random_.between(0, room), std::min(room, std::ssize(ids_))});
    for (std::int64_t left = random_.between(0, 3);
         !ids_.empty() && (left > 0 || std::ssize(ids_) > wanted); --left) {
      std::swap(ids_[random_.between(0, std::ssize(ids_) - 1)], ids_.back());
      value_of_.erase(ids_.back());
      ids_.pop_back();
    }
    while (std::ssize(ids_) < wanted) {
      const std::int64_t id = random_.between(0, most_ids - 1);
      if (value_of_.emplace(id, ++stamp_).second) ids_.push_back(id);
    }
    if (random_.between(0, 1) == 0) default_value_ = ++stamp_;
    weight_.assign(capacity_ * width, NAN);
    for (std::size_t row = 0; row < ids_.size(); ++row)
      std::fill_n(&weight_[row * width], width, value_of_[ids_[row]]);
    if (has_default_) std::fill_n(weight_.end() - width, width, default_value_);
  }

  [[nodiscard]] Model model(bool streamed = false) const {
    ModelTable named{.name = "t",
                     .table = Matrix(streamed ? nullptr : weight_.data(), capacity_, width),
                     .ids = ids_};
    named.table.default_row = has_default_;
    if (streamed) {
      named.read_rows = [this](std::int64_t first, const MutableMatrix& rows) {
        std::copy_n(&weight_.at(first * width), rows.rows * width, static_cast<float*>(rows.data));
      };
    }
    return {{named}};
  }

  // What every id should give.
  [[nodiscard]] Values expected() const {
    Values all(most_ids, has_default_ ? default_value_ : 0);
    for (const auto& [id, value] : value_of_) all[id] = value;
    return all;
  }

  static Values served_by(const PreparedModel& served, std::int64_t times = 1) {
    Ints ids(most_ids * times);
    for (std::int64_t i = 0; i < std::ssize(ids); ++i) ids[i] = i % most_ids;
    Values all =
        row_values(output_of(served, std::ssize(ids), {ids, Bags::fixed(std::ssize(ids), 1)}));
    all.resize(most_ids);
    return all;
  }

 private:
  Random random_;
  bool has_default_;
  std::int64_t capacity_ = 100;
  float stamp_ = 1, default_value_ = 1;
  Ints ids_;
  std::map<std::int64_t, float> value_of_;
  std::vector<float> weight_;
};

using ChangingTables = ModelFiles;

TEST_F(ChangingTables, AServerFollowsATableThatGrowsShrinksAndChangesItsCapacity) {
  for (int seed = 0; seed < case_count(4); ++seed) {
    Drifting table(seed, seed / 2 % 2 == 1);
    table.drift();
    ModelExporter exporter, streaming;
    const Folder own;
    exporter.save(own / "base", table.model());
    streaming.save(own / "streamed base", table.model(true));
    EXPECT_TRUE(own.read("base") == own.read("streamed base"));
    Gate gate;
    PreparedModel served(own / "base", {}, loadings[seed % 2], {.executor = &gate});
    ModelFile file(own / "base", loadings[seed % 2]);
    for (int round = 0; round < 25; ++round) {
      SCOPED_TRACE(text("seed ", seed, ", round ", round));
      const Values before = table.expected();
      table.drift();
      const std::string delta = text(round), streamed = text("streamed ", round);
      exporter.save_delta(own / delta, table.model());
      streaming.save_delta(own / streamed, table.model(true));
      ASSERT_TRUE(own.read(delta) == own.read(streamed));
      file.apply(own / delta);
      if (exporter.version() == served.version()) continue;
      gate.update(
          served, own / delta,
          [&] { require(Drifting::served_by(served, 40) == before, "the old run"); },
          [&] { require(Drifting::served_by(served) == table.expected(), "a run meanwhile"); });
      ASSERT_EQ(Drifting::served_by(served), table.expected());
      EXPECT_EQ(served.features()[0].rows, table.model().tables[0].table.weight.rows);
    }
    save_model(own / "fresh", table.model());
    save_model(own / "followed", file.model());
    EXPECT_TRUE(own.read("fresh") == own.read("followed"));
  }
}

TEST_F(ChangingTables, AFileHasOnlyTheUsedRowsAndNoTraceOfARemovedId) {
  constexpr std::int64_t capacity = 200'000, width = 32, secret = 0x5ec2e75ec2e7;
  constexpr float secret_value = 12345.678F;
  std::vector<float> weight(capacity * width, 1);
  IdMap map(capacity);
  admit(map, {1, 2, 3, 4, 5, 6, 7, 8, 9, secret});
  std::fill_n(&weight[9 * width], width, secret_value);
  const Matrix rows(weight.data(), capacity, width);
  Model model{{{"floats", rows}, {"packed", rows, Format::fp8_e4m3}}};
  model.tables[0].table.ids = model.tables[1].table.ids = &map;
  const auto has_trace = [&](const std::string& name) {
    const std::string bytes = folder.read(name);
    return bytes.find({reinterpret_cast<const char*>(&secret), 8}) != std::string::npos ||
           bytes.find({reinterpret_cast<const char*>(&secret_value), 4}) != std::string::npos;
  };
  ModelExporter exporter;
  exporter.save(folder / "base", model);
  EXPECT_LT(folder.read("base").size(), 4000);
  EXPECT_TRUE(has_trace("base"));
  static_cast<void>(map.remove(Ints{secret}));  // its row is not even cleared
  exporter.save_delta(folder / "delta", model);
  save_model(folder / "fresh", model);
  EXPECT_FALSE(has_trace("delta") || has_trace("fresh"));
  ModelFile file(folder / "base");
  file.apply(folder / "delta");
  EXPECT_EQ(static_cast<const float*>(file.model().tables[0].table.weight.data)[9 * width], 0);
  EXPECT_EQ(file.model().tables[1].table.scale, 0x1p-8F);

  // An operation that was made from the file sees new ids, and never a table that has moved.
  const PreparedForward earlier = forward_of(file.model());
  admit(map, {11});
  std::fill_n(&weight[9 * width], width, 0.5);
  exporter.save_delta(folder / "new id", model);
  file.apply(folder / "new id");
  EXPECT_EQ(row_values(output_of(earlier, 1, {Ints{11, 11}, Bags::fixed(2, 1)}))[0], 0.5);
  static_cast<void>(map.resize(100));
  model.tables[0].table.weight.rows = model.tables[1].table.weight.rows = 100;
  EXPECT_EQ(exporter.save_delta(folder / "smaller", model), 0);
  check_refused(ErrorCode::wrong_base, {"capacity"}, [&] { file.apply(folder / "smaller"); });
}

TEST_F(ChangingTables, AServerWithAFileOfTheFirstFormatFollowsANewerTrainer) {
  const std::string old = BAGJIT_TEST_FIXTURES "/models/";
  ModelFile trainer(old + "base.safetensors");
  ModelExporter exporter;
  exporter.save(folder / "base", trainer.model());
  EXPECT_NE(exporter.version(), trainer.version());  // it has lost the rows without an id
  trainer.apply(old + "delta.safetensors");
  exporter.save_delta(folder / "delta", trainer.model());
  const auto output = [](const PreparedModel& served) {
    Ints indices;
    for (std::int64_t i = 0; i < 4 * 200; ++i) indices.push_back(i < 600 ? i % 3 : i - 700);
    return output_of(served, 200, {indices, Bags::fixed(800, 1)});
  };
  PreparedModel by_old_delta(old + "base.safetensors");
  by_old_delta.update(old + "delta.safetensors");
  for (const Loading loading : loadings) {
    PreparedModel served(old + "base.safetensors", {}, loading);
    served.update(folder / "delta");
    EXPECT_EQ(served.version(), exporter.version());
    output(served).check_same_bits(output(by_old_delta));
    served.update(folder / "base");
    served.update(folder / "delta");
    output(served).check_same_bits(output(by_old_delta));
  }
}

TEST_F(ChangingTables, AListOfIdsAndAStreamAreChecked) {
  const Array table = powers_of_two();
  const auto check = [&](const char* phrase, const ModelTable& named) {
    check_refused(ErrorCode::invalid_argument, {phrase},
                  [&] { save_model(folder / "x", {{named}}); });
  };
  const Ints twice{1, 2, 1}, five{1, 2, 3, 4, 5}, six{1, 2, 3, 4, 5, 6};
  Table with_default = table.matrix();
  with_default.default_row = true;
  check("id 1 is listed twice", {.name = "t", .table = table.matrix(), .ids = twice});
  check("more ids than rows", {.name = "t", .table = table.matrix(), .ids = six});
  check("must have no id", {.name = "t", .table = with_default, .ids = five});
  check("default_row", {"t", with_default});
  ModelTable streamed{
      .name = "t", .table = table.matrix(), .read_rows = [](std::int64_t, const MutableMatrix&) {
        throw Mismatch("a rank died");
      }};
  check("both data and read_rows", streamed);
  streamed.table.weight.data = nullptr;
  EXPECT_THROW(save_model(folder / "x", {{streamed}}), Mismatch);
  EXPECT_EQ(folder.count_files(), 0);
}

// Its windows need scales of their own, and one has only zeros.
TEST_F(ChangingTables, AStreamedTableHasTheBytesOfOneInMemory) {
  constexpr std::int64_t rows = 2100, width = 1024;
  std::vector<float> weight(rows * width, -0.0F);
  weight[1500 * width] = 0.001F;
  weight.back() = 0.01F;
  ModelTable streamed{"t", Matrix(nullptr, Format::fp32, rows, width), Format::fp8_e4m3};
  streamed.read_rows = [&](std::int64_t first, const MutableMatrix& part) {
    EXPECT_LE(part.rows * width * 4, 4 << 20);
    std::copy_n(&weight.at(first * width), part.rows * width, static_cast<float*>(part.data));
  };
  EXPECT_EQ(save_model(folder / "streamed", {{streamed}}),
            save_model(folder / "whole",
                       {{{"t", Matrix(weight.data(), rows, width), Format::fp8_e4m3}}}));
  EXPECT_TRUE(folder.read("streamed") == folder.read("whole"));
}

TEST_F(ChangingTables, ATableWithRoomIsHeldOnceAndAMappedOneStaysInTheFilesPages) {
  if (sanitized) GTEST_SKIP() << "a sanitizer has memory of its own";
  constexpr std::int64_t rows = 1 << 13, width = 1024, size = rows * width * 4, little = 12 << 20;
  const auto save = [&](ModelExporter& exporter, std::int64_t capacity, const char* name) {
    Ints ids(rows);
    std::iota(ids.begin(), ids.end(), 0);
    const auto ones = [](std::int64_t, const MutableMatrix& part) {
      std::fill_n(static_cast<float*>(part.data), part.rows * width, 1);
    };
    const Model model{{{"t", Matrix(nullptr, Format::fp32, capacity, width), {}, ids, ones}}};
    exporter.version() == 0 ? exporter.save(folder / name, model)
                            : static_cast<void>(exporter.save_delta(folder / name, model));
  };
  ModelExporter exporter;
  save(exporter, 4 * rows, "base");
  save(exporter, 8 * rows, "larger");
  const auto measure = [&] {
    const std::int64_t before = memory("RssAnon");
    {
      const ModelFile mapped(folder / "base", Loading::mapped);
      require(memory("RssAnon") - before < little, "the mapped table was copied");
    }
    std::ofstream("/proc/self/clear_refs") << 5;  // starts the peak again
    const std::int64_t resident = memory("VmRSS");
    ModelFile(folder / "base").apply(folder / "larger");
    require(memory("VmHWM") - resident < size + little, "it took ", memory("VmHWM") - resident);
  };
  check_forked(measure, [] {});
}

}  // namespace
}  // namespace bagjit::test
