// What the program around a call may do: trap on arithmetic, or change an input under it.
#include <gtest/gtest.h>
#include <xmmintrin.h>

#include <cfenv>
#include <cmath>
#include <thread>

#include "bagjit/bagjit.hpp"
#include "support/examples.hpp"
#include "support/fresh_process.hpp"
#include "support/training.hpp"

namespace bagjit::test {
namespace {

using Operations = std::vector<std::pair<const char*, std::function<void(const Execution&)>>>;

// Every operation that takes indices, on arrays that a test may go on to change.
struct Scene {
  static constexpr std::int64_t rows = 4;
  static constexpr std::int64_t width = 20;
  static constexpr std::int64_t bags = 2000;
  static constexpr std::int64_t lookups = 4 * bags;

  explicit Scene(const Values& values) : table(uniform_rows(Format::fp32, values, width)) {
    for (std::int64_t i = 0; i < lookups; ++i) indices[i] = (i + i / 4) % rows;  // no repeats
    for (std::int64_t bag = 0; bag <= bags; ++bag) offsets[bag] = 4 * bag;
    std::ranges::fill(lengths, 4);
  }

  Operations operations(const Bags& cuts, Pooling pooling) {
    const Batch batch{{indices, cuts, pooling}, grad(bags)};
    Operations all{
        {"forward",
         [=, this](auto& e) { forward(table.matrix(), batch.lookups, out(bags), {}, e); }},
        {"prepared",
         [=, this](auto& e) {
           const Table only = table.matrix();
           const Feature feature{.pooling = pooling};
           PreparedForward({&only, 1}, {&feature, 1}, {}, e).run({indices, cuts}, out(bags));
         }},
        {"renorm", [=, this](auto& e) { renorm(table.clone().matrix(), batch.lookups, {}, e); }},
        {"backward", [=, this](auto& e) { backward(out(rows), batch, {}, e); }},
        {"sparse_backward",
         [=, this](auto& e) {
           Ints touched(rows);
           SparseGradient gradient{rows, touched, out(rows)};
           sparse_backward(gradient, batch, {}, e);
         }},
        {"input_block", [this](auto& e) {
           const std::array terms{Embedding{table.matrix(), indices}};
           input_block_forward({terms, Norm{.eps = 0}}, out(lookups), e);
           input_block_backward({terms, Norm{.eps = 0}}, grad(lookups), {out(lookups)}, e);
         }}};
    if (pooling != Pooling::sum) return all;
    all.emplace_back("sample_weights_backward", [=, this](auto& e) {
      sample_weights_backward(table.matrix(), batch, grad_weights.vector(), e);
    });
    return all;
  }

  void train(const Bags& cuts, const Optimizer& optimizer, const Execution& execution) const {
    const std::array batch{Batch{{indices, cuts}, grad(bags)}};
    Trainee({table}, optimizer.rule).step(batch, optimizer, execution);
    Trainee trainee({table}, optimizer.rule);
    PreparedTraining(trainee.views(), {}, optimizer, {}, execution)
        .step({indices, cuts}, grad(bags));
  }

  // The last rows, so that the guard page follows them.
  [[nodiscard]] MutableMatrix out(std::int64_t count) const {
    return {output.floats().last(count * width).data(), count, width};
  }
  [[nodiscard]] Matrix grad(std::int64_t count) const {
    return {zeros.floats().data(), count, width, 0};
  }

  Array table;
  Array zeros = uniform_rows(Format::fp32, {0}, width);
  Array output{Format::fp32, lookups, width};
  Array grad_weights{Format::fp32, 1, lookups};
  std::array<Buffer, 3> memory{Buffer(8 * lookups, Placement::before_guard),
                               Buffer(8 * (bags + 1), Placement::before_guard),
                               Buffer(8 * bags, Placement::before_guard)};
  std::span<std::int64_t> indices = memory[0].as<std::int64_t>();
  std::span<std::int64_t> offsets = memory[1].as<std::int64_t>();
  std::span<std::int64_t> lengths = memory[2].as<std::int64_t>();
};

// The traps must also be on again afterwards.
void check_no_signal(const std::function<void()>& call) {
  constexpr int traps = FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW | FE_UNDERFLOW;
  feenableexcept(traps);
  const unsigned masks = _mm_getcsr() & _MM_MASK_MASK;
  call();
  const bool kept = (_mm_getcsr() & _MM_MASK_MASK) == masks;
  fedisableexcept(traps);
  require(kept, "the call changed the caller's traps");
}

TEST(FloatTraps, LarsOnARowOfZerosRaisesNoSignal) {
  in_fresh_process([] {
    const Scene scene({0, 0, 0, 0});
    for (const Execution& execution : every_execution()) {
      check_no_signal([&] { scene.train(Bags::offsets(scene.offsets), {Rule::lars}, execution); });
    }
  });
}

TEST(FloatTraps, NoOperationRaisesASignal) {
  in_fresh_process([] {
    Scene scene({0, HUGE_VAL, -HUGE_VAL, 3e38});
    const Bags bags = Bags::offsets(scene.offsets);
    const Matrix table = scene.table.matrix();
    const Array halves(Format::fp16, Scene::rows, Scene::width);
    const Array packed(Format::int4, Scene::rows, Scene::width);
    Executions executions = every_isa();
    executions.push_back(on_threads(3));
    for (const Execution& e : executions) {
      for (const auto& operation : scene.operations(bags, Pooling::sum))
        check_no_signal([&] { operation.second(e); });
      check_no_signal([&] {
        for (const Rule rule : rules) scene.train(bags, {.rule = rule, .max_row_norm = 1}, e);
        convert(scene.table.vector(), halves.vector(), e);
        norm_forward(table, {}, halves.matrix(), e);
        norm_backward(table, {}, table, halves.matrix(), {}, e);
        check_refused(ErrorCode::unrepresentable, {"row"},
                      [&] { quantize(table, packed.matrix(), e); });
        dequantize(packed.matrix(), halves.matrix(), e);
        check_refused(ErrorCode::invalid_argument, {"lr"},
                      [&] { scene.train(bags, {.lr = NAN}, e); });
        check_refused(ErrorCode::invalid_argument, {"max_norm"},
                      [&] { renorm(halves.matrix(), {}, {.max_norm = NAN}, e); });
      });
    }
  });
}

// In place of a second thread, whose timing is luck, this changes an input just before the
// `turn`th parallel step of a call: after its checks, and between any two of its phases.
class Meddler : public Executor {
 public:
  Meddler(int turn, std::function<void()> change) : turn_(turn), change_(std::move(change)) {}
  [[nodiscard]] int workers() const override { return 3; }
  void parallel_for(std::int64_t count, Task task, void* context) override {
    if (turn_-- == 0) change_();
    for (std::int64_t i = 0; i < count; ++i) task(context, i);
  }
  [[nodiscard]] bool meddled() const { return turn_ < 0; }

 private:
  int turn_;
  std::function<void()> change_;
};

// A call may end with any result, or with an error about its input.
void check_survives(const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    require(error.code() <= ErrorCode::bad_index, error.what());
  }
}

Operations with_every_form(Scene& scene) {
  Operations all;
  for (const Bags& bags : {Bags::offsets(scene.offsets), Bags::lengths(scene.lengths)}) {
    for (const Pooling pooling : {Pooling::sum, Pooling::mean})
      std::ranges::copy(scene.operations(bags, pooling), std::back_inserter(all));
    all.emplace_back("train_step", [&scene, bags](auto& e) { scene.train(bags, {}, e); });
  }
  return all;
}

TEST(ChangingInput, BetweenTheStepsOfACallIsSurvived) {
  Scene scene({1, 2, 4, 8});
  for (const auto& operation : with_every_form(scene)) {
    SCOPED_TRACE(operation.first);
    for (const std::span array : {scene.indices, scene.offsets, scene.lengths}) {
      const Ints saved(array.begin(), array.end());
      for (const std::int64_t value : {-(1L << 40), 0L, Scene::lookups, 1L << 40}) {
        for (int turn = 0;; ++turn) {
          Meddler meddler(turn, [&] { std::fill(array.begin() + 7, array.end(), value); });
          check_survives([&] { operation.second({.executor = &meddler}); });
          std::ranges::copy(saved, array.begin());
          if (meddler.meddled()) continue;
          EXPECT_GT(turn, 0) << "the call was too small to be shared";
          break;
        }
      }
    }
  }
}

TEST(ChangingInput, ByAnotherThreadIsSurvived) {
  if (thread_sanitized) GTEST_SKIP() << "the race is the point";
  Scene scene({1, 2, 4, 8});
  const std::jthread writer([&](const std::stop_token& stop) {
    Random random(0);
    while (!stop.stop_requested()) {
      const std::span array = random.pick({scene.indices, scene.offsets, scene.lengths});
      volatile std::int64_t& value = array[random.next() % array.size()];
      const std::int64_t saved = value;
      value = random.pick<std::int64_t>({-(1L << 40), 0, Scene::lookups, 1L << 40});
      for (int wait = 0; wait < 2000; ++wait) value = +value;
      value = saved;
    }
  });
  for (const auto& operation : with_every_form(scene)) {
    for (int round = 0; round < case_count(40); ++round)
      check_survives([&] { operation.second(on_threads(1 + round % 3)); });
  }
}

}  // namespace
}  // namespace bagjit::test
