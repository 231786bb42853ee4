// Models and id maps that change while other threads read them.
#include <thread>

#include "models.hpp"
#include "refused_calls.hpp"
#include "support/fresh_process.hpp"

namespace bagjit::test {
namespace {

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
        std::filesystem::remove(folder / "delta");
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

// Only the first of a repeated bag's ids become addresses, so no kernel may read the others.
TEST_F(LiveUpdates, ServeSharedAndRepeatedBagsInEveryKindOfTable) {
  constexpr std::int64_t users = 3;
  constexpr std::int64_t samples = 300;
  Trained trained;
  ModelExporter exporter;
  exporter.save(folder / "base", trained.model);
  trained.train();
  exporter.save_delta(folder / "delta", trained.model);
  save_model(folder / "fresh", trained.model);

  const auto few = trained.draw_request(users);
  const Request distinct{few.first, Bags::offsets(few.second)};
  const Array of_users = output_of(PreparedModel(folder / "fresh"), users, distinct);
  const Array right(Format::fp32, samples, of_users.width());
  for (std::int64_t sample = 0; sample < samples; ++sample)
    std::ranges::copy(of_users.row(sample * users / samples), right.row(sample).begin());
  Ints choices, indices, offsets{0};
  for (std::size_t i = 0; i < samples * trained.model.features.size(); ++i) {
    const std::int64_t* const bag = &few.second[i * users / samples];
    choices.push_back(static_cast<std::int64_t>(i * users / samples % users));
    indices.insert(indices.end(), few.first.begin() + bag[0], few.first.begin() + bag[1]);
    offsets.push_back(std::ssize(indices));
  }
  const Request repeated{indices, Bags::offsets(offsets)};
  const Request shared{.indices = distinct.indices, .bags = distinct.bags, .choices = choices};

  Gate gate;
  PreparedModel served(folder / "base", {}, {}, {.executor = &gate});
  const auto check = [&] {
    for (const Request& request : {repeated, shared})
      output_of(served, samples, request).check_same_bits(right);
  };
  gate.update(
      served, folder / "delta", [&] { output_of(served, samples, repeated); }, check);
  check();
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
// a map has only some of the ids, and each version gives them other rows. Each version's
// attachment is its digit, unless `mismatched` plants that of the one before.
class Ring {
 public:
  static constexpr int versions = 4;
  static constexpr std::int64_t keys = 48;
  static constexpr std::int64_t width = 160;

  explicit Ring(const Folder& folder, bool mismatched = false) : folder_(folder) {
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
      const std::string digit = text((mismatched && v == 2 ? 1 : v) % versions);
      model.attachments["digit"] = digit;
      if (v == 0) exporter.save(base(), model);
      if (v != 0) exporter.save_delta(folder / text(v), model);
      numbers_[v % versions] = exporter.version();
    }
    for (std::int64_t i = 0; i < 2 * keys; ++i) indices_.push_back(i % keys);
  }

  [[nodiscard]] std::string base() const { return folder_ / "base"; }
  // The n-th update, from 1. One in twelve is a whole model.
  [[nodiscard]] std::string update(int n) const {
    return n % 12 == 0 ? base() : folder_ / text((n - 1) % versions + 1);
  }

  // Each version's object refers to its attachment.
  [[nodiscard]] PreparedModel open(Loading loading = {}) const {
    const auto build = [](const NewVersion& next) {
      return std::make_shared<std::string_view>(next.attachments.at("digit"));
    };
    return {base(), {}, ModelOptions{.loading = loading, .build = build}};
  }

  // Looks every key up, and returns the version that it saw. Throws if that was not one, whole.
  template <class Operation>
  int read(const Operation& operation) const {
    std::vector<float> output(keys * 2 * width);
    const auto report =
        operation.run({indices_, Bags::fixed(2 * keys, 1)}, {output.data(), keys, 2 * width});
    const int version = static_cast<int>(output[0]) - 1;
    if constexpr (std::is_same_v<Operation, PreparedModel>) {
      if (report.version != numbers_.at(version)) throw Mismatch("the version is another");
      if (report.unknown != keys / 2) throw Mismatch("the unknown ids are miscounted");
      if (*static_cast<std::string_view*>(report.object.get()) != text(version))
        throw Mismatch("the attachment is another version's");
    }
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
  std::array<std::uint64_t, versions> numbers_{};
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
    PreparedModel served = ring.open(loading);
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

TEST_F(LiveUpdates, ThatCheckNoticesAPlantedAttachmentOfAnotherVersion) {
  const Ring ring(folder, true);
  PreparedModel served = ring.open();
  try {
    with_readers([&] { ring.read(served); },
                 [&](const auto& await_read) {
                   for (int n = 1; n <= Ring::versions; ++n) {
                     served.update(ring.update(n));
                     await_read();
                   }
                 });
    ADD_FAILURE() << "it passed";
  } catch (const Mismatch& mismatch) {
    EXPECT_STREQ(mismatch.what(), "the attachment is another version's");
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
  PreparedModel served = ring.open();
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
  PreparedModel served = ring.open();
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

TEST_F(LiveUpdates, AChildNeedsNoAdviceThatASandboxRefuses) {
  if (sanitized) GTEST_SKIP() << "a sanitizer's allocator may be locked at the fork";
  save_chain();
  const auto fork_during_a_run = [&] {
    refuse_call(SYS_madvise, EINVAL);
    struct Forks : Executor {
      [[nodiscard]] int workers() const override { return 2; }
      void parallel_for(std::int64_t count, Task task, void* context) override {
        run_together(2, [&](int thread) {
          if (thread == 1) check_forked(in_child, [] {});
        });
        for (std::int64_t i = 0; i < count; ++i) task(context, i);
        ++calls;
      }
      std::function<void()> in_child;
      int calls = 0;
    } forks;
    PreparedModel served(folder / "base", {}, {}, {.executor = &forks});
    forks.in_child = [&] {
      served.update(folder / "first");
      require(sum_of_all_five(served) == 34, "the child did not update");
    };
    Ints many(400'000);  // in bags that differ, since equal ones are pooled once
    for (std::int64_t i = 0; i < std::ssize(many); ++i) many[i] = i % 3;
    output_of(served, 2000, {many, Bags::fixed(2000, 200)});
    require(forks.calls > 0, "nothing forked");
  };
  check_forked(fork_during_a_run, [] {});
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
