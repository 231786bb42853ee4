#include <gtest/gtest.h>

#include <new>
#include <vector>

#include "bagjit/bagjit.hpp"

namespace {

class Exhausted : public bagjit::Executor {
 public:
  [[nodiscard]] int workers() const override { return 2; }
  void parallel_for(std::int64_t /*count*/, Task /*task*/, void* /*context*/) override {
    throw std::bad_alloc();
  }
};

// An Error promises that nothing changed, which is not known of a step that a pool abandons.
TEST(Executor, ItsOwnLackOfMemoryIsNotAnError) {
  const std::vector<int> indices(100'000);
  const std::vector<float> grad_output(1000);
  std::vector<float> weight(1);
  std::int64_t steps = 0;
  Exhausted pool;
  const bagjit::Batch batch{{.indices = indices, .bags = bagjit::Bags::fixed(1000, 100)},
                            {grad_output.data(), 1000, 1}};
  const bagjit::TrainedTable table{.weight = {weight.data(), 1, 1}, .steps = &steps};
  EXPECT_THROW(bagjit::train_step(table, batch, {}, {.executor = &pool}), std::bad_alloc);
}

}  // namespace
