// Whatever happens to a model's files, a server gives the rows that were saved, or an error.
#include <sys/mman.h>

#include "models.hpp"
#include "refused_calls.hpp"
#include "support/fresh_process.hpp"

namespace bagjit::test {
namespace {

std::string model_fixture(const std::string& name) {
  return text(std::ifstream(BAGJIT_TEST_FIXTURES "/models/" + name + ".safetensors").rdbuf());
}

// Its version, its features, and their outputs for every row and id that the models below have.
std::string all_that_it_serves(const PreparedModel& served) {
  std::string seen = text(served.version());
  for (const FeatureColumns& each : served.features()) seen += text(each.name, each.width);
  const std::int64_t features = std::ssize(served.features());
  Ints indices;
  for (std::int64_t i = 0; i < features * 48; ++i) indices.push_back(i % 48 - 24);
  const Array output = output_of(served, 48, {indices, Bags::fixed(features * 48, 1)});
  return seen.append(reinterpret_cast<const char*>(output.floats().data()),
                     output.floats().size_bytes());
}

// The same for a file's tables, whatever their ids are.
std::string all_that_it_holds(const ModelFile& file) {
  std::string seen = text(file.version());
  const auto add = [&](const void* start, std::size_t bytes) {
    seen.append(static_cast<const char*>(start), bytes);
  };
  for (const ModelTable& named : file.model().tables) {
    const Table& table = named.table;
    seen += text(named.name, name(table.weight.format), table.scale, table.hashed);
    add(table.weight.data, table.weight.rows * table.weight.stride_bytes);
    if (table.ids != nullptr) add(table.ids->ids().data(), table.ids->ids().size_bytes());
    if (table.row_map) add(table.row_map->data(), table.row_map->size_bytes());
  }
  for (const ModelFeature& named : file.model().features)
    add(named.feature.position_weights.data(), named.feature.position_weights.size_bytes());
  for (const auto& [name, bytes] : file.model().attachments) seen += text(name, bytes);
  return seen;
}

// A flipped bit, a range of zeros, or a copy of `other` that was stopped at any point.
std::string with_damage(std::string bytes, const std::string& other, Random& random) {
  const std::int64_t start = random.between(0, std::ssize(bytes) - 1);
  const std::int64_t count = random.between(1, random.pick<std::int64_t>({8, 64, 1 << 20}));
  switch (random.between(0, 4)) {
    case 0:
      std::fill_n(bytes.begin() + start, std::min(count, std::ssize(bytes) - start), 0);
      return bytes;
    case 1:
      return bytes.replace(start, count, other.substr(start % other.size(), count));
    case 2:
      return bytes.substr(0, start);
    default:
      bytes[start] = static_cast<char>(bytes[start] ^ 1 << random.between(0, 7));
      return bytes;
  }
}

class DamagedModels : public ModelFiles {
 protected:
  static constexpr Signature lenient{.skip_bad_indices = true};

  // As a new file, since ext4 flushes one that is truncated and written again.
  std::string write_damaged(const std::string& bytes) {
    std::filesystem::remove(folder / "damaged");
    return folder.write("damaged", bytes);
  }

  // Damage that is not refused must have changed nothing that is served, as in the header's
  // padding.
  void check_damage(const std::string& base, const std::string& delta, int cases) {
    const std::string base_path = folder.write("base", base);
    const std::string holds_before = all_that_it_holds(ModelFile(base_path));
    ModelFile file(base_path);
    file.apply(folder.write("delta", delta));
    const std::string holds_after = all_that_it_holds(file);
    save_model(folder / "next", file.model());
    const std::string next = folder.read("next");
    const std::string after = all_that_it_serves(PreparedModel(folder / "next", lenient));
    PreparedModel served(base_path, lenient);
    const std::string before = all_that_it_serves(served);

    Random random(base.size());
    int refusals = 0;
    const auto takes = [&](const std::function<void()>& open) {
      try {
        open();
        return true;
      } catch (const Error& error) {
        require(error.code() == ErrorCode::bad_file || error.code() == ErrorCode::wrong_base,
                error.what());
        ++refusals;
        return false;
      }
    };
    for (int i = 0; i < cases; ++i) {
      SCOPED_TRACE(i);
      const std::string path = write_damaged(with_damage(base, next, random));
      std::string seen;
      if (takes([&] { seen = all_that_it_holds(ModelFile(path, loadings[i % 2])); })) {
        ASSERT_TRUE(seen == holds_before || seen == holds_after);
      }
      write_damaged(with_damage(i % 2 == 0 ? delta : next, base, random));
      const bool updated = takes([&] { served.update(path); });
      seen = all_that_it_serves(served);
      ASSERT_TRUE(seen == before || (updated && seen == after));
      if (updated) served.update(base_path);
    }
    EXPECT_GT(refusals, cases);
  }
};

TEST_F(DamagedModels, NoFlippedBitZeroedRangeOrStoppedCopyGivesAWrongRow) {
  Trained trained;
  trained.model.features.resize(trained.model.tables.size());
  trained.train();
  std::vector<float> positions(40, 0.5);
  const std::string layers[]{std::string(300, 'a'), std::string(400, 'b')};
  trained.model.features[0].feature.position_weights = positions;
  trained.model.attachments = {{"kept", layers[0]}, {"mlp", layers[0]}};
  ModelExporter exporter;
  exporter.save(folder / "base", trained.model);
  trained.train();
  positions[0] = 2;
  trained.model.attachments["mlp"] = layers[1];
  exporter.save_delta(folder / "delta", trained.model);
  check_damage(folder.read("base"), folder.read("delta"), case_count(300));
}

TEST_F(DamagedModels, NorInFilesOfTheFirstFormat) {
  check_damage(model_fixture("base"), model_fixture("delta"), case_count(1500));
}

TEST_F(DamagedModels, EveryByteOfAModelIsChecked) {
  const std::string sound = model_fixture("base");
  const std::string right = all_that_it_holds(ModelFile(folder.write("model", sound)));
  for (std::size_t i = 0; i < sound.size(); ++i) {
    std::string bytes = sound;
    bytes[i] = static_cast<char>(bytes[i] ^ 1 << i % 8);
    try {
      ASSERT_TRUE(all_that_it_holds(ModelFile(write_damaged(bytes))) == right) << i;
    } catch (const Error& error) {
      ASSERT_EQ(error.code(), ErrorCode::bad_file) << error.what();
    }
  }
}

TEST_F(DamagedModels, TheRowMapOfATableWithoutColumnsIsCheckedToo) {
  const Array empty(Format::fp32, 3, 0);
  const std::vector<std::int32_t> row_map{2, -1, 0};
  save_model(folder / "model", {{{"t", {empty.matrix(), row_map}}}});
  std::string bytes = folder.read("model");
  bytes.back() = 1;
  check_refused(ErrorCode::bad_file, {"damaged"},
                [&] { ModelFile(folder.write("model", bytes), Loading::huge_pages); });
}

TEST_F(DamagedModels, WritingOverAFileDoesNotReachTheModelThatCameFromIt) {
  const Array large = uniform_rows(Format::fp32, Values(1000, 1));
  save_model(folder / "other", model_of(uniform_rows(Format::fp32, Values(1000, 3))));
  ModelExporter exporter;
  exporter.save(folder / "base", model_of(large));
  std::ranges::fill(large.floats().first(example_width), 2);
  exporter.save_delta(folder / "delta", model_of(large));
  const std::string base = folder.read("base"), other = folder.read("other");
  const auto overwrite = [&] {
    Random random(1);
    PreparedModel served(folder / "base");
    const ModelFile file(folder / "base");
    const std::string held = all_that_it_holds(file);
    served.update(folder / "delta");
    for (int i = 0; i < 30; ++i) {
      folder.write("base", i == 0 ? other : i == 1 ? "" : with_damage(base, other, random));
      folder.write("delta", with_damage(other, base, random));
      require(sum_of_all_five(served) == 6 && all_that_it_holds(file) == held, "other rows");
    }
  };
  check_forked(overwrite, [] {});
}

using Updates = ModelFiles;

TEST_F(Updates, AWholeModelMustGiveARequestTheSameMeaning) {
  const Array table = powers_of_two();
  const std::vector<std::int32_t> row_map{0, 1, 2, 3, -1};
  const IdMap map(5);
  const Model plain{{{"t", table.matrix()}}, {{"f", {.pooling = Pooling::mean}}}};
  std::vector<std::pair<const char*, Model>> others;
  const auto other = [&](const char* cause) -> Model& {
    return others.emplace_back(cause, plain).second;
  };
  other("keys").tables[0].table.hashed = true;
  other("keys").tables[0].table.ids = &map;
  other("pooling").features[0].feature.pooling = Pooling::max;
  other("padding_idx").features[0].feature.padding_idx = 3;
  other("names").features[0].name = "g";
  save_model(folder / "plain", plain);
  for (const auto& [cause, model] : others) {
    const std::uint64_t version = save_model(folder / "other", model);
    PreparedModel served(folder / "plain"), reverse(folder / "other");
    check_refused(ErrorCode::wrong_base, {cause}, [&] { served.update(folder / "other"); });
    check_refused(ErrorCode::wrong_base, {cause}, [&] { reverse.update(folder / "plain"); });
    EXPECT_EQ(sum_of_all_five(served), 6.2F);
    EXPECT_EQ(reverse.version(), version);
  }

  save_model(folder / "pruned", {{{"u", {table.matrix(), row_map}, Format::bf16}}, plain.features});
  PreparedModel served(folder / "plain");
  served.update(folder / "pruned");
  EXPECT_EQ(sum_of_all_five(served), 3);
}

TEST_F(Updates, AStoredRowThatIsNotFiniteOpensButReplacesNothingThatIsServed) {
  const std::string base = folder.write("base", model_fixture("finite"));
  const std::string delta = folder.write("delta", model_fixture("nan_delta"));
  const std::string whole = folder.write("whole", model_fixture("nan"));
  PreparedModel served(base);
  for (const std::string& path : {delta, whole}) {
    check_refused(ErrorCode::unrepresentable, {"row 3", "NaN"}, [&] { served.update(path); });
    EXPECT_EQ(sum_of_all_five(served), 31);
  }
  ModelFile file(base);
  file.apply(delta);
  EXPECT_TRUE(all_that_it_holds(file) == all_that_it_holds(ModelFile(whole)));
}

// Such as "r--p".
std::string protection_of(const std::string& path) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.ends_with(path)) return line.substr(line.find(' ') + 1, 4);
  }
  return "unmapped";
}

// mlockall copies each page of a private mapping that is writable.
TEST_F(Updates, AMappingIsReadOnlyUntilADeltaComes) {
  save_chain();
  const std::string base = std::filesystem::canonical(folder / "base");
  const PreparedModel copied(base);
  EXPECT_EQ(protection_of(base), "unmapped");
  PreparedModel served(base, {}, Loading::mapped);
  check_refused(ErrorCode::wrong_base, {}, [&] { served.update(folder / "second"); });
  EXPECT_EQ(protection_of(base), "r--p");
  served.update(folder / "first");
  EXPECT_EQ(protection_of(base), "rw-p");
  EXPECT_EQ(sum_of_all_five(served), 34);
}

TEST_F(Updates, MemoryThatTheSystemRefusesIsOutOfMemory) {
  if (sanitized) GTEST_SKIP() << "a sanitizer maps memory of its own";
  save_chain();
  save_model(folder / "large", model_of(uniform_rows(Format::fp32, Values(1 << 15, 1))));
  for (const Loading loading : loadings) {
    PreparedModel served(folder / "base", {}, loading);
    const std::uint64_t before = served.version();
    const auto without_memory = [&] {
      refuse_call(SYS_mmap, ENOMEM);
      check_refused(ErrorCode::out_of_memory, {}, [&] { served.update(folder / "large"); });
      require(served.version() == before, "the model has changed");
    };
    check_forked(without_memory, [] {});
  }
}

}  // namespace
}  // namespace bagjit::test
