#include "simulation.hpp"

#include <algorithm>
#include <vector>

#include "timing.hpp"

namespace peers {
namespace {

class ReplayExecutor final : public bagjit::Executor {
 public:
  explicit ReplayExecutor(int workers) : busy_(workers) {}

  [[nodiscard]] int workers() const override { return static_cast<int>(busy_.size()); }

  void parallel_for(std::int64_t count, Task task, void* context) override {
    inside += seconds_of([&] {
      std::ranges::fill(busy_, 0);
      for (std::int64_t i = 0; i < count; ++i) {
        const double seconds = seconds_of([&] { task(context, i); });
        *std::ranges::min_element(busy_) += seconds;
        tasks += seconds;
      }
      makespan += std::ranges::max(busy_);
    });
  }

  double inside = 0;  // the tasks and this bookkeeping
  double tasks = 0;
  double makespan = 0;

 private:
  std::vector<double> busy_;
};

}  // namespace

Replay simulate(int workers, const std::function<void(bagjit::Executor&)>& call) {
  ReplayExecutor executor(workers);
  const double total = seconds_of([&] { call(executor); });
  const double serial = total - executor.inside;
  return {
      .work = serial + executor.tasks, .serial = serial, .makespan = serial + executor.makespan};
}

}  // namespace peers
