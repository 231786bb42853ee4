// What the operators use of ONNX Runtime: a node as it loads, one run of it, and its threads.
#pragma once

#include <onnxruntime_c_api.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "bagjit/error.hpp"
#include "bagjit/execution.hpp"

namespace bagjit::ort {

// The first release that lends its threads to an operator. Every later one still offers it.
inline constexpr std::uint32_t api_version = 17;

using Shape = std::vector<std::int64_t>;

[[noreturn]] void refuse(const std::string& message, ErrorCode code = ErrorCode::invalid_argument);
std::string text_of(const Shape& shape);
std::int64_t size_of(std::span<const std::int64_t> shape);

struct Tensor {
  const void* data = nullptr;
  ONNXTensorElementDataType type = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  Shape shape;
};

// An attribute that is absent reads as empty, and one of another type is refused.
class Node {
 public:
  Node(const OrtApi& api, const OrtKernelInfo* info) : api_(api), info_(info) {}

  [[nodiscard]] bool has(const char* name) const;
  [[nodiscard]] std::optional<std::int64_t> integer(const char* name) const;
  [[nodiscard]] std::vector<std::int64_t> integers(const char* name) const;
  [[nodiscard]] std::vector<float> floats(const char* name) const;
  [[nodiscard]] std::string text(const char* name) const;
  // Spaces divide them, since the C API reads no list of strings.
  [[nodiscard]] std::vector<std::string> words(const char* name) const;

  [[nodiscard]] std::vector<std::string> input_names() const;
  // Its memory lives as long as the session.
  [[nodiscard]] std::optional<Tensor> constant(std::int64_t input) const;

 private:
  void require_absent(const char* name, const char* type) const;

  const OrtApi& api_;
  const OrtKernelInfo* info_;
};

// While it lives, `session_threads` on this thread are those of its session.
class Run {
 public:
  Run(const OrtApi& api, OrtKernelContext* context);
  Run(const Run&) = delete;
  ~Run();

  [[nodiscard]] Tensor input(std::int64_t position) const;
  [[nodiscard]] float* output(const Shape& shape) const;
  void parallel_for(std::int64_t count, Executor::Task task, void* context) const;

 private:
  const OrtApi& api_;
  OrtKernelContext* context_;
};

// Outside a Run, its tasks run on the caller.
Execution session_threads();

}  // namespace bagjit::ort
