#include "runtime.hpp"

#include <algorithm>
#include <atomic>
#include <iterator>
#include <memory>
#include <sstream>
#include <thread>

namespace bagjit::ort {
namespace {

thread_local const Run* current_run = nullptr;

bool succeeded(const OrtApi& api, OrtStatus* status) {
  if (status != nullptr) api.ReleaseStatus(status);
  return status == nullptr;
}

void check(const OrtApi& api, OrtStatus* status) {
  if (status == nullptr) return;
  const std::unique_ptr<OrtStatus, decltype(api.ReleaseStatus)> owned(status, api.ReleaseStatus);
  refuse(api.GetErrorMessage(status));
}

// `read(values, &size)` gives the size first, and then the values.
template <class Values, class Read>
Values sized(const OrtApi& api, Read read) {
  std::size_t size = 0;
  if (!succeeded(api, read(nullptr, &size)) || size == 0) return {};
  Values values(size, 0);
  check(api, read(values.data(), &size));
  if constexpr (std::is_same_v<Values, std::string>) values.pop_back();  // its final zero
  return values;
}

Tensor tensor_of(const OrtApi& api, const OrtValue* value) {
  if (value == nullptr) refuse("an input has no value");
  OrtTensorTypeAndShapeInfo* info = nullptr;
  check(api, api.GetTensorTypeAndShape(value, &info));
  const std::unique_ptr<OrtTensorTypeAndShapeInfo, decltype(api.ReleaseTensorTypeAndShapeInfo)>
      owned(info, api.ReleaseTensorTypeAndShapeInfo);
  Tensor tensor;
  std::size_t rank = 0;
  check(api, api.GetTensorElementType(info, &tensor.type));
  check(api, api.GetDimensionsCount(info, &rank));
  tensor.shape.resize(rank);
  check(api, api.GetDimensions(info, tensor.shape.data(), rank));
  void* data = nullptr;  // this release has no function for reading alone
  check(api, api.GetTensorMutableData(const_cast<OrtValue*>(value), &data));
  tensor.data = data;
  return tensor;
}

class SessionThreads : public Executor {
 public:
  // The C API does not tell a pool's size. More tasks than threads cost little.
  [[nodiscard]] int workers() const override { return cores_; }

  void parallel_for(std::int64_t count, Task task, void* context) override {
    if (current_run != nullptr) return current_run->parallel_for(count, task, context);
    for (std::int64_t i = 0; i < count; ++i) task(context, i);
  }

 private:
  int cores_ = std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
};

}  // namespace

void refuse(const std::string& message, ErrorCode code) { throw Error(code, message); }

std::string text_of(const Shape& shape) {
  std::string text;
  for (const std::int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

std::int64_t size_of(std::span<const std::int64_t> shape) {
  std::int64_t all = 1;
  for (const std::int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(all, size, &all))
      refuse("the shape " + text_of({shape.begin(), shape.end()}) + " is out of range");
  }
  return all;
}

bool Node::has(const char* name) const {
  std::int64_t whole = 0;
  float real = 0;
  std::size_t size = 0;
  return succeeded(api_, api_.KernelInfoGetAttribute_int64(info_, name, &whole)) ||
         succeeded(api_, api_.KernelInfoGetAttribute_float(info_, name, &real)) ||
         succeeded(api_, api_.KernelInfoGetAttribute_string(info_, name, nullptr, &size)) ||
         succeeded(api_, api_.KernelInfoGetAttributeArray_int64(info_, name, nullptr, &size)) ||
         succeeded(api_, api_.KernelInfoGetAttributeArray_float(info_, name, nullptr, &size));
}

void Node::require_absent(const char* name, const char* type) const {
  if (has(name)) refuse(std::string("the attribute ") + name + " must be " + type);
}

std::optional<std::int64_t> Node::integer(const char* name) const {
  std::int64_t value = 0;
  if (succeeded(api_, api_.KernelInfoGetAttribute_int64(info_, name, &value))) return value;
  require_absent(name, "an integer");
  return {};
}

std::vector<std::int64_t> Node::integers(const char* name) const {
  auto values = sized<Shape>(api_, [&](std::int64_t* to, std::size_t* size) {
    return api_.KernelInfoGetAttributeArray_int64(info_, name, to, size);
  });
  if (values.empty()) require_absent(name, "a list of integers");
  return values;
}

std::vector<float> Node::floats(const char* name) const {
  auto values = sized<std::vector<float>>(api_, [&](float* to, std::size_t* size) {
    return api_.KernelInfoGetAttributeArray_float(info_, name, to, size);
  });
  if (values.empty()) require_absent(name, "a list of floats");
  return values;
}

std::string Node::text(const char* name) const {
  auto value = sized<std::string>(api_, [&](char* to, std::size_t* size) {
    return api_.KernelInfoGetAttribute_string(info_, name, to, size);
  });
  if (value.empty()) require_absent(name, "a string");
  return value;
}

std::vector<std::string> Node::words(const char* name) const {
  std::istringstream all(text(name));
  return {std::istream_iterator<std::string>(all), {}};
}

std::vector<std::string> Node::input_names() const {
  std::size_t count = 0;
  check(api_, api_.KernelInfo_GetInputCount(info_, &count));
  std::vector<std::string> names;
  for (std::size_t i = 0; i < count; ++i) {
    names.push_back(sized<std::string>(api_, [&](char* to, std::size_t* size) {
      return api_.KernelInfo_GetInputName(info_, i, to, size);
    }));
  }
  return names;
}

std::optional<Tensor> Node::constant(std::int64_t input) const {
  int is_constant = 0;
  const OrtValue* value = nullptr;
  check(api_, api_.KernelInfoGetConstantInput_tensor(info_, input, &is_constant, &value));
  if (is_constant == 0) return {};
  return tensor_of(api_, value);
}

Run::Run(const OrtApi& api, OrtKernelContext* context) : api_(api), context_(context) {
  current_run = this;
}

Run::~Run() { current_run = nullptr; }

Tensor Run::input(std::int64_t position) const {
  const OrtValue* value = nullptr;
  check(api_, api_.KernelContext_GetInput(context_, position, &value));
  return tensor_of(api_, value);
}

float* Run::output(const Shape& shape) const {
  OrtValue* value = nullptr;
  check(api_, api_.KernelContext_GetOutput(context_, 0, shape.data(), shape.size(), &value));
  void* data = nullptr;
  check(api_, api_.GetTensorMutableData(value, &data));
  return static_cast<float*>(data);
}

// The pool orders these accesses already. The counter shows that to ThreadSanitizer, which does not
// see into ONNX Runtime.
void Run::parallel_for(std::int64_t count, Executor::Task task, void* context) const {
  struct Job {
    Executor::Task task;
    void* context;
    std::atomic<std::int64_t> left;
  } job{task, context, 0};
  job.left = count;
  const auto work = [](void* given, std::size_t index) {
    Job& own = *static_cast<Job*>(given);
    if (own.left != 0) own.task(own.context, static_cast<std::int64_t>(index));
    --own.left;
  };
  check(api_, api_.KernelContext_ParallelFor(context_, work, count, 0, &job));
  if (job.left != 0) refuse("ONNX Runtime did not run every task", ErrorCode::internal);
}

Execution session_threads() {
  static auto* const threads = new SessionThreads;  // a session may outlive this library's statics
  return {.threads = 1, .executor = threads};
}

}  // namespace bagjit::ort
