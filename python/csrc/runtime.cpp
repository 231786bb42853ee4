#include "runtime.hpp"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <atomic>
#include <string>

#include "bagjit/runtime.hpp"
#include "tensors.hpp"

namespace bagjit::python {
namespace {

class TorchExecutor final : public Executor {
 public:
  [[nodiscard]] int workers() const override {
    return static_cast<int>(torch::stable::get_num_threads());
  }

  // PyTorch splits a range evenly, so each of its threads draws tasks from a counter instead.
  void parallel_for(std::int64_t count, Task task, void* context) override {
    std::atomic<std::int64_t> next = 0;
    const std::int64_t threads = std::min<std::int64_t>(count, workers());
    torch::stable::parallel_for(0, threads, 1, [&](std::int64_t /*begin*/, std::int64_t /*end*/) {
      for (std::int64_t index = next++; index < count; index = next++) task(context, index);
    });
  }
};

std::string library_version() { return version(); }

}  // namespace

Execution execution() {
  constexpr std::size_t most_bytes_kept = std::size_t{256} << 20;
  static TorchExecutor executor;  // a served model keeps it
  thread_local Workspace workspace;
  if (workspace.bytes() > most_bytes_kept) workspace = {};
  return {.executor = &executor, .workspace = &workspace};
}

STABLE_TORCH_LIBRARY_FRAGMENT(bagjit, library) {
  library.def("version() -> str");
  library.def("advise_huge_pages(Tensor tensor) -> ()");
  library.def("move_to_huge_pages(Tensor tensor) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(bagjit, CompositeExplicitAutograd, library) {
  library.impl("version", BAGJIT_BOX(&library_version));
}

STABLE_TORCH_LIBRARY_IMPL(bagjit, CPU, library) {
  library.impl("advise_huge_pages", BAGJIT_BOX(&advise_huge_pages));
  library.impl("move_to_huge_pages", BAGJIT_BOX(&move_to_huge_pages));
}

}  // namespace bagjit::python
