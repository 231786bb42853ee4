// A model under a memory limit, whose disk or file goes wrong.

#include <cstring>
#include <thread>

#include "limited_models.hpp"
#include "refused_calls.hpp"
#include "support/fresh_process.hpp"

namespace {

// Of this thread's reads: every n-th fails with `error`, and each gives at most so many bytes.
struct ReadFaults {
  int every = 0;
  int error = 0;
  std::size_t most_bytes = SIZE_MAX;
  std::int64_t calls = 0;
  std::int64_t bytes = 0;
};
thread_local ReadFaults read_faults;

}  // namespace

// It takes the place of the C library's, in this program.
extern "C" ssize_t faulty_pread(int file, void* into, std::size_t size, off_t at) asm("pread");
extern "C" ssize_t faulty_pread(int file, void* into, std::size_t size, off_t at) {
  ++read_faults.calls;
  if (read_faults.every != 0 && read_faults.calls % read_faults.every == 0) {
    errno = read_faults.error;
    return -1;
  }
  const ssize_t count =
      syscall(SYS_pread64, file, into, std::min(size, read_faults.most_bytes), at);
  read_faults.bytes += std::max<ssize_t>(count, 0);
  return count;
}

namespace bagjit::test {
namespace {

class DiskFaults : public ModelFiles {
 protected:
  static constexpr std::int64_t rows = 4096;
  static constexpr std::int64_t limit = 128 << 10;

  void SetUp() override { exporter.save(path, table.model()); }
  void TearDown() override { read_faults = {}; }

  [[nodiscard]] std::int64_t offset_of(std::int64_t row) const {
    const std::vector<float> values(Numbered::width, static_cast<float>(row));
    return static_cast<std::int64_t>(folder.read("model").find(
        std::string_view(reinterpret_cast<const char*>(values.data()), Numbered::row_bytes)));
  }

  void flip_bit(std::int64_t offset, int bit = 0) const {
    std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
    const int byte = file.seekg(offset).get();
    file.seekp(offset).put(static_cast<char>(byte ^ 1 << bit));
  }

  Numbered table{rows};
  ModelExporter exporter;
  std::string path = folder / "model";
  Random random{5};
};

TEST_F(DiskFaults, OpeningReadsNoTableAndARequestReadsEachPieceOnce) {
  read_faults = {};
  const PreparedModel served = limited(path, limit);
  EXPECT_LT(read_faults.bytes, rows * Numbered::row_bytes / 100);
  read_faults = {};
  const Ints wanted{900, 8, 900, 9, 2000, 8, 900};
  EXPECT_EQ(Numbered::look_up(served, wanted), wanted);
  EXPECT_EQ(read_faults.calls, 3);
  EXPECT_EQ(read_faults.bytes, 3 * 1024);
  EXPECT_EQ(served.cache_counts().bytes_read, 3 * 1024);
}

TEST_F(DiskFaults, ShortAndInterruptedReadsGoOn) {
  read_faults = {.every = 3, .error = EINTR, .most_bytes = 100};
  const PreparedModel served = limited(path, limit);
  const Ints wanted = draw_rows(random, 200, rows);
  EXPECT_EQ(Numbered::look_up(served, wanted), wanted);
  EXPECT_GT(read_faults.calls, 2000);
}

TEST_F(DiskFaults, AFailedReadFailsOnlyItsRequestOrItsUpdate) {
  PreparedModel served = limited(path, limit);
  table.set(7, 1);
  exporter.save_delta(folder / "delta", table.model());
  const Ints wanted = rows_from(100, 50, 60);
  read_faults = {.every = 20, .error = EIO};
  check_refused(ErrorCode::file_system, {path, "Input/output error"},
                [&] { Numbered::look_up(served, wanted); });
  for (int nth = 1; served.version() != exporter.version(); ++nth) {
    read_faults = {};
    ASSERT_EQ(Numbered::look_up(served, {7}), Ints{7});
    read_faults = {.every = nth, .error = EIO};
    try {
      served.update(folder / "delta");
      ASSERT_GT(nth, 2);
    } catch (const Error& error) {
      ASSERT_EQ(error.code(), ErrorCode::file_system);
    }
  }
  read_faults = {};
  EXPECT_EQ(Numbered::look_up(served, wanted), wanted);
  EXPECT_EQ(Numbered::look_up(served, {7}), Ints{8});
}

TEST_F(DiskFaults, AFlippedBitFailsTheRequestsThatReadItsPiece) {
  const PreparedModel served = limited(path, limit);
  const std::int64_t start = offset_of(1000) - 1000 * Numbered::row_bytes;
  for (std::int64_t row = 8; row < rows; row += 21) {
    const std::int64_t offset = start + row * Numbered::row_bytes + random.between(0, 255);
    flip_bit(offset, row % 8);
    check_refused(ErrorCode::bad_file, {path, "numbered", text("rows ", row / 4 * 4, " to ")}, [&] {
      Numbered::look_up(served, {0, row});
    });
    EXPECT_EQ(Numbered::look_up(served, {row - 4}), Ints{row - 4});
    flip_bit(offset, row % 8);
    EXPECT_EQ(Numbered::look_up(served, {row}), Ints{row});
  }
}

TEST_F(DiskFaults, DamagedHashesOrIdsAreRefusedOnOpening) {
  IdMap map(rows);
  admit(map, rows_from(1'000'000, rows));
  Model model = table.model();
  model.tables[0].table.ids = &map;
  save_model(path, model);
  const std::int64_t enough = least_limit(path) + limit;
  const std::int64_t tables_end = offset_of(rows - 1) + Numbered::row_bytes;
  const auto size = static_cast<std::int64_t>(std::filesystem::file_size(path));
  ASSERT_EQ(size - tables_end, rows * 8 + rows + 8);
  for (std::int64_t offset = size - 1; offset >= tables_end;
       offset -= offset > size - 9 ? 4 : 1499) {
    flip_bit(offset, 7);
    check_refused(ErrorCode::bad_file, {"numbered", "damaged"}, [&] { limited(path, enough); });
    check_refused(ErrorCode::bad_file, {"numbered", "damaged"}, [&] { PreparedModel{path}; });
    flip_bit(offset, 7);
  }
}

TEST_F(DiskFaults, ATruncatedOrOverwrittenFileGivesErrorsAndARenamedOneNone) {
  const PreparedModel served = limited(path, limit);
  const Ints kept = rows_from(4000, 8);
  Numbered::look_up(served, kept);
  const std::string original = folder.read("model");
  std::filesystem::resize_file(path, original.size() / 2);
  check_refused(ErrorCode::bad_file, {path, "truncated"},
                [&] { Numbered::look_up(served, {3000}); });
  for (std::int64_t row = 0; row < rows; ++row) table.set(row, 1);
  save_model(folder / "other", table.model());
  folder.write("model", folder.read("other"));
  check_refused(ErrorCode::bad_file, {path, "overwritten"},
                [&] { Numbered::look_up(served, {9}); });
  EXPECT_EQ(Numbered::look_up(served, kept), kept);
  folder.write("model", original);
  std::filesystem::rename(folder / "other", path);
  EXPECT_EQ(Numbered::look_up(served, {9, 3000}), (Ints{9, 3000}));
}

TEST_F(DiskFaults, AWholeUpdateIsCheckedInFullBeforeItIsServed) {
  save_model(folder / "served", table.model());
  PreparedModel served = limited(folder / "served", limit);
  table.set(5, 1);
  save_model(path, table.model());
  flip_bit(offset_of(3333));
  check_refused(ErrorCode::bad_file, {"numbered", "damaged"}, [&] { served.update(path); });
  EXPECT_EQ(Numbered::look_up(served, {5, 3333}), (Ints{5, 3333}));
}

TEST_F(DiskFaults, ItNeedsOnlyPlainReadsAndAWarmRequestNoSystemCall) {
  check_forked(
      [&] {
        for (const int call : {SYS_io_uring_setup, SYS_io_setup, SYS_fadvise64, SYS_madvise})
          refuse_call(call, EPERM);
        const PreparedModel served = limited(path, limit);
        const Ints wanted = rows_from(0, 100, 37);
        require(Numbered::look_up(served, wanted) == wanted, "wrong rows");
        if (BAGJIT_TEST_SANITIZED) return;  // whose allocators make calls
        std::vector<float> output(wanted.size() * Numbered::width);
        allow_only_exit();
        served.run({wanted, Bags::fixed(100, 1)}, {output.data(), 100, Numbered::width});
        _exit(output.back() == 99 * 37 ? 0 : 1);
      },
      [] {});
}

// Version v adds 10,000 v to every fifth row.
TEST_F(DiskFaults, ReadersNeverSeeAWrongRowUnderDeltasEvictionAndFaults) {
  constexpr std::int64_t changing = 120;
  constexpr int versions = 6;
  std::map<std::uint64_t, std::int64_t> added{{exporter.version(), 0}};
  for (int v = 1; v <= versions; ++v) {
    for (std::int64_t i = 0; i < changing; ++i) table.set(5 * i, 10'000 * (v % versions));
    exporter.save_delta(folder / text("delta", v), table.model());
    added[exporter.version()] = 10'000 * (v % versions);
  }
  const std::int64_t damaged = offset_of(333);
  PreparedModel served = limited(path, 64 << 10);
  const int readers = std::clamp<int>(static_cast<int>(std::thread::hardware_concurrency()), 3, 16);
  std::atomic<std::int64_t> right = 0;
  std::atomic<std::int64_t> failed = 0;
  std::atomic<bool> done = false;
  run_together(readers + 1, [&](int thread) {
    const std::shared_ptr<void> ends(nullptr, [&](void*) { done = true; });
    for (int turn = 0; thread == readers && turn < 20 * versions && !done; ++turn) {
      for (const std::int64_t before = right; right < before + 20 && !done;)
        std::this_thread::yield();
      served.update(folder / text("delta", turn % versions + 1));
      if (turn % 18 == 17) served.update(path);
      flip_bit(damaged);
      for (const std::int64_t before = right; right < before + 5 && !done;)
        std::this_thread::yield();
      flip_bit(damaged);
    }
    read_faults = {.every = 997, .error = EIO, .most_bytes = thread == 0 ? 700 : SIZE_MAX};
    for (Random own(thread); thread != readers && !done;) {
      const Ints wanted = draw_rows(own, 40, own.pick({100, 700}));
      try {
        std::uint64_t version = 0;
        const Ints got = Numbered::look_up(served, wanted, &version);
        for (std::size_t i = 0; i < got.size(); ++i) {
          const bool changes = wanted[i] % 5 == 0 && wanted[i] < 5 * changing;
          require(got[i] == wanted[i] + (changes ? added.at(version) : 0), "row ", wanted[i],
                  " holds ", got[i]);
        }
        ++right;
      } catch (const Error& error) {
        require(error.code() == ErrorCode::file_system || error.code() == ErrorCode::bad_file,
                error.what());
        ++failed;
      }
    }
    read_faults = {};
  });
  EXPECT_GT(failed, 0);
  EXPECT_GT(served.cache_counts().hits, 10'000);
  EXPECT_GT(served.cache_counts().misses, 10'000);
}

}  // namespace
}  // namespace bagjit::test
