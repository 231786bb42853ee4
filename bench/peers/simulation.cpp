#include "simulation.hpp"

#include <algorithm>
#include <vector>

#include "timing.hpp"

namespace bench::peers {
namespace {

// Keeps the seconds of each task of each parallel region, over repeats of one call.
class Recorder final : public bagjit::Executor {
 public:
  explicit Recorder(int workers) : workers_(workers) {}

  [[nodiscard]] int workers() const override { return workers_; }

  void parallel_for(std::int64_t count, Task task, void* context) override {
    inside_ += seconds_of([&] {
      if (next_region_ == regions.size()) regions.emplace_back();
      auto& tasks = regions[next_region_++];
      tasks.resize(count);
      for (std::int64_t i = 0; i < count; ++i) {
        tasks[i].push_back(seconds_of([&] { task(context, i); }));
      }
    });
  }

  void record(const std::function<void(bagjit::Executor&)>& call) {
    next_region_ = 0;
    inside_ = 0;
    const double total = seconds_of([&] { call(*this); });
    serial.push_back(total - inside_);
  }

  std::vector<std::vector<Samples>> regions;
  Samples serial;

 private:
  int workers_;
  std::size_t next_region_ = 0;
  double inside_ = 0;  // the tasks and this bookkeeping
};

}  // namespace

Replay simulate(int workers, int repeats, const std::function<void(bagjit::Executor&)>& call) {
  Recorder recorder(workers);
  for (int repeat = 0; repeat < repeats; ++repeat) recorder.record(call);
  const double serial = median(recorder.serial);
  Replay replay{.work = serial, .serial = serial, .makespan = serial};
  for (const auto& tasks : recorder.regions) {
    std::vector<double> busy(workers);
    for (const Samples& task : tasks) {
      *std::ranges::min_element(busy) += median(task);
      replay.work += median(task);
    }
    replay.makespan += std::ranges::max(busy);
  }
  return replay;
}

}  // namespace bench::peers
