// One command's library call, with its arrays ready.
#pragma once

#include <cstdint>
#include <memory>

#include "bagjit/execution.hpp"
#include "files/safetensors.hpp"
#include "report.hpp"
#include "source.hpp"

namespace bagjit::cli {

class Job {
 public:
  Job() = default;
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  virtual ~Job() = default;

  // The timed call.
  virtual void run(const Execution& execution) = 0;
  // Computes the result, which points into the job and holds until the next call.
  virtual safetensors::Contents compute(const Execution& execution) = 0;
  // Untimed: changes the inputs, so that the next call does not find its rows in the cache.
  virtual void redraw() {}
  // Adds to a result what is saved with it, but is neither hashed nor checked.
  virtual void add_companions(safetensors::Contents& /*result*/) const {}

  [[nodiscard]] virtual Record describe() const = 0;
  [[nodiscard]] virtual Record describe_timed_calls() const { return {}; }
  [[nodiscard]] virtual std::int64_t lookups() const = 0;
  // Such a call runs on the portable kernels.
  [[nodiscard]] virtual bool has_fp64() const { return false; }
};

// Each job keeps a reference to its source.
std::unique_ptr<Job> make_forward(const Source& source);
std::unique_ptr<Job> make_request(const Source& source);
std::unique_ptr<Job> make_model(const Source& source);
std::unique_ptr<Job> make_backward(const Source& source);
std::unique_ptr<Job> make_train(const Source& source);
std::unique_ptr<Job> make_quantize(const Source& source);
std::unique_ptr<Job> make_norm(const Source& source);
std::unique_ptr<Job> make_input_block(const Source& source);

}  // namespace bagjit::cli
