// Prepared operations among threads, through eviction and across a fork.
#include <dlfcn.h>
#include <gtest/gtest.h>
#include <pthread.h>

#include <deque>
#include <thread>

#include "bagjit/bagjit.hpp"
#include "support/bag_tester.hpp"
#include "support/examples.hpp"
#include "support/fresh_process.hpp"
#include "support/requests.hpp"
#include "support/training.hpp"

namespace {
thread_local int locks_taken = 0;
}  // namespace

// A sanitizer has its own version.
#if !BAGJIT_TEST_SANITIZED
extern "C" int pthread_mutex_lock(pthread_mutex_t* mutex) noexcept {
  using Lock = int (*)(pthread_mutex_t*);
  static constinit std::atomic<Lock> next = nullptr;
  if (next == nullptr) next = reinterpret_cast<Lock>(dlsym(RTLD_NEXT, "pthread_mutex_lock"));
  ++locks_taken;
  return next.load()(mutex);
}
#endif

namespace bagjit::test {
namespace {

// Empties the cache, and keeps it so.
class PreparedWithoutACache : public testing::Test {
 protected:
  void SetUp() override { set_cache_limit(0); }
  void TearDown() override { set_cache_limit(limit_); }

 private:
  std::int64_t limit_ = cache_stats().limit;
};

// One operation, and requests that between them need every kind of kernel.
class Server {
 public:
  Server() {
    BagTester tester;
    tester.tables({{7, 16}, {40, 64, Format::bf16}, {9, 32, Format::int8}});
    tester.features({{0}, {1}, {2}, {0, Pooling::mean}});
    for (const Bags::Form form : {Bags::Form::offsets, Bags::Form::lengths, Bags::Form::fixed}) {
      for (const std::int64_t bags : {1, 30}) {
        tester.form(form).bags(bags, 3).lengths(Lengths::mixed);
        // One seed gives them all the same tables.
        const Workload& work = work_.emplace_back(tester.spec());
        const Array& right = right_.emplace_back(Format::fp32, bags, 128);
        forward(work.tables, work.batches[0].lookups, right.matrix(), {}, {.threads = 1});
      }
    }
    const Lookups& lookups = work_[0].batches[0].lookups;
    prepared_.emplace(work_[0].tables, lookups.features, signature_of(lookups, Format::fp32));
  }

  // Returns the locks that the runs took.
  [[nodiscard]] int serve() const {
    int locks = 0;
    for (std::size_t i = 0; i < work_.size(); ++i) {
      const Array output(Format::fp32, right_[i].rows(), 128);
      const int before = locks_taken;
      prepared_->run(flat_request(work_[i].batches[0].lookups), output.matrix());
      locks += locks_taken - before;
      output.check_same_bits(right_[i]);
    }
    return locks;
  }

 private:
  std::deque<Workload> work_;
  Arrays right_;
  std::optional<PreparedForward> prepared_;
};

std::int64_t cache_lookups() { return cache_stats().hits + cache_stats().misses; }

TEST_F(PreparedWithoutACache, ForwardServesManyThreadsWithNoLockAndNoLookup) {
  const int locks = locks_taken;
  const Server server;
  EXPECT_TRUE(sanitized || locks_taken > locks) << "generation takes a lock, which must be counted";
  const std::int64_t lookups = cache_lookups();
  run_together(16, [&](int) {
    for (int round = 0; round < case_count(20); ++round) require(server.serve() == 0, "a lock");
  });
  EXPECT_EQ(cache_lookups(), lookups);
}

TEST_F(PreparedWithoutACache, ForwardKeepsItsKernelsAcrossAFork) {
  const Server server;
  const auto serve = [&] {
    const std::int64_t lookups = cache_lookups();
    require(server.serve() == 0 && cache_lookups() == lookups, "a kernel was looked up");
  };
  check_forked(serve, serve);
}

// The first table's rows are hot.
struct Trainer {
  explicit Trainer(const Execution& execution)
      : training(trainee.views(), lookups.features, optimizer, signature_of(lookups, Format::fp32),
                 execution) {}
  void step() { training.step(flat_request(lookups), work.batches[0].grad_output); }
  void check_after(int steps) const {
    Trainee right(work.arrays, optimizer.rule);
    while (steps-- > 0) right.step(work.batches, optimizer, on_threads(1));
    trainee.check_same_bits(right);
  }

  Workload work{BagTester()
                    .tables({{2, 24, Format::bf16}, {90, 8}})
                    .features({{0}, {1}})
                    .bags(300, 24)
                    .spec()};
  const Lookups& lookups = work.batches[0].lookups;
  Optimizer optimizer{Rule::rowwise_adagrad};
  Trainee trainee{work.arrays, optimizer.rule};
  PreparedTraining training;
};

TEST_F(PreparedWithoutACache, TrainingKeepsItsKernelsAcrossAFork) {
  Trainer trainer(on_threads(1));
  const auto train = [&] {
    const std::int64_t lookups = cache_lookups();
    trainer.step();
    trainer.step();
    require(cache_lookups() == lookups, "a kernel was looked up");
    trainer.check_after(2);
  };
  check_forked(train, train);
}

// Calls `intrude` on another thread, in the middle of a step.
class Intruded : public Executor {
 public:
  [[nodiscard]] int workers() const override { return 2; }
  void parallel_for(std::int64_t count, Task task, void* context) override {
    run_together(1, [&](int) { intrude(); });
    for (std::int64_t i = 0; i < count; ++i) task(context, i);
  }
  std::function<void()> intrude;
};

TEST(PreparedTraining, RefusesASecondCaller) {
  Intruded executor;
  Trainer trainer({.executor = &executor});
  int refusals = 0;
  executor.intrude = [&] {
    check_refused(ErrorCode::invalid_argument, {"one caller"}, [&] { trainer.step(); });
    ++refusals;
  };
  trainer.step();
  trainer.step();
  EXPECT_GT(refusals, 2);
  trainer.check_after(2);
}

TEST(PreparedTraining, TakesWholeStepsFromThreadsThatRace) {
  Trainer trainer(on_threads(1));
  std::atomic<int> taken = 0;
  run_together(4, [&](int) {
    for (int attempt = 0; attempt < case_count(20); ++attempt) {
      try {
        trainer.step();
        ++taken;
      } catch (const Error&) {
        std::this_thread::yield();
      }
    }
  });
  EXPECT_GT(taken, 0);
  trainer.check_after(taken);
}

}  // namespace
}  // namespace bagjit::test
