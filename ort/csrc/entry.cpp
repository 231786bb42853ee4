// All that the library exports.
#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <mutex>
#include <string_view>

#include "bagjit/convert.hpp"
#include "bagjit/onnx.h"
#include "formats.hpp"
#include "operators.hpp"

namespace bagjit::ort {
namespace {

struct Kernel {
  const OrtApi& api;
  std::unique_ptr<Operator> operation;
};

// ONNX Runtime puts the node's name before the message of a run.
template <class Work>
OrtStatus* status_of(const OrtApi& api, Work work) noexcept {
  try {
    work();
    return nullptr;
  } catch (const Error& error) {
    const bool is_input = error.code() <= ErrorCode::too_large;
    return api.CreateStatus(is_input ? ORT_INVALID_ARGUMENT : ORT_FAIL, error.what());
  } catch (const std::exception& error) {
    return api.CreateStatus(ORT_FAIL, error.what());
  }
}

template <class Work>
const char* message_of(Work work) noexcept {
  thread_local std::array<char, 512> message;
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    return std::strncpy(message.data(), error.what(), message.size() - 1);
  }
}

// Any inputs, and one float32 output. The attributes say what each input is.
struct Definition : OrtCustomOp {
  const char* name;
  std::unique_ptr<Operator> (*make)(const Node&);

  Definition(const char* name, decltype(make) make) : OrtCustomOp{}, name(name), make(make) {
    using Self = const OrtCustomOp*;
    version = api_version;
    GetName = [](Self self) { return static_cast<const Definition*>(self)->name; };
    GetExecutionProviderType = [](Self) { return "CPUExecutionProvider"; };
    GetStartVersion = GetEndVersion = [](Self) { return 1; };
    GetInputTypeCount = GetOutputTypeCount = [](Self) { return std::size_t{1}; };
    GetInputType = [](Self, std::size_t) { return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED; };
    GetOutputType = [](Self, std::size_t) { return ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT; };
    GetInputCharacteristic = [](Self, std::size_t) { return INPUT_OUTPUT_VARIADIC; };
    GetOutputCharacteristic = [](Self, std::size_t) { return INPUT_OUTPUT_REQUIRED; };
    GetInputMemoryType = [](Self, std::size_t) { return OrtMemTypeDefault; };
    GetVariadicInputMinArity = GetVariadicOutputMinArity = [](Self) { return 1; };
    GetVariadicInputHomogeneity = GetVariadicOutputHomogeneity = [](Self) { return 0; };
    CreateKernelV2 = [](Self self, const OrtApi* api, const OrtKernelInfo* info, void** kernel) {
      const auto& own = *static_cast<const Definition*>(self);
      return status_of(*api, [&] { *kernel = new Kernel{*api, own.make(Node(*api, info))}; });
    };
    KernelComputeV2 = [](void* kernel, OrtKernelContext* context) {
      const Kernel& own = *static_cast<const Kernel*>(kernel);
      return status_of(own.api, [&] { own.operation->run(Run(own.api, context)); });
    };
    KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  }
};

// A domain must outlive its sessions, so each copy of ONNX Runtime gets one for good.
OrtStatus* add_domain(const OrtApi& api, OrtSessionOptions* options) {
  static const std::array<Definition, 2> definitions{
      {{"Lookup", make_lookup}, {"ModelLookup", make_model_lookup}}};
  static std::mutex mutex;
  static auto* const domains = new std::map<const OrtApi*, OrtCustomOpDomain*>;
  const std::scoped_lock lock(mutex);
  OrtCustomOpDomain*& domain = (*domains)[&api];
  if (domain == nullptr) {
    OrtCustomOpDomain* made = nullptr;
    if (OrtStatus* const status = api.CreateCustomOpDomain("ai.bagjit", &made)) return status;
    for (const Definition& definition : definitions) {
      if (OrtStatus* const status = api.CustomOpDomain_Add(made, &definition)) return status;
    }
    domain = made;
  }
  return api.AddCustomOpDomain(options, domain);
}

Format format_named(std::string_view name) {
  const auto names = format_names();
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) refuse(std::string(name) + " is no format");
  return static_cast<Format>(found - names.begin());
}

}  // namespace
}  // namespace bagjit::ort

using namespace bagjit;
using namespace bagjit::ort;

extern "C" {

BAGJIT_API OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  if (const OrtApi* const api = base->GetApi(api_version)) return add_domain(*api, options);
  return base->GetApi(1)->CreateStatus(ORT_FAIL, "bagjit needs ONNX Runtime 1.17 or later");
}

const char* bagjit_onnx_update(const char* path, const char* update) {
  return message_of([&] {
    if (path == nullptr || update == nullptr) refuse("a path is null");
    update_models(path, update);
  });
}

// The rest is private to the converter, which comes in one package with this library.

BAGJIT_API const char* bagjit_onnx_private_row_bytes(const char* format, std::int64_t width,
                                                     std::int64_t* bytes) {
  return message_of([&] { *bytes = row_bytes(format_named(format), width); });
}

BAGJIT_API const char* bagjit_onnx_private_fp8_scale(const char* format, float peak, float* scale) {
  return message_of(
      [&] { *scale = fp8_scale(Matrix(&peak, 1, 1), format_named(format), {.threads = 1}); });
}

BAGJIT_API const char* bagjit_onnx_private_pack(const char* name, const float* values,
                                                std::int64_t rows, std::int64_t width, float scale,
                                                void* packed) {
  return message_of([&] {
    const Format format = format_named(name);
    const Execution serial{.threads = 1};
    if (format <= Format::fp64) {
      convert({values, Format::fp32, rows * width}, {packed, format, rows * width}, serial);
    } else if (scale == 1) {
      quantize({values, rows, width}, {packed, format, rows, width}, serial);
    } else {
      quantize_scaled({values, rows, width}, scale, {packed, format, rows, width}, serial);
    }
  });
}
}
