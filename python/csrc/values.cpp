#include "values.hpp"

#include <dlfcn.h>
#include <torch/csrc/stable/ops.h>

#include <array>
#include <atomic>
#include <bit>
#include <cstring>
#include <string>

#include "tensors.hpp"

namespace bagjit::python {
namespace {

using IsNegated = bool (*)(AtenTensorHandle);

std::atomic<bool> private_symbols_allowed = true;

Tensor alias_of(AtenTensorHandle tensor) {
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_new_tensor_handle(tensor, &handle));
  return Tensor(handle);
}

// The stable ABI cannot read the negative bit, and Python's `is_neg` gives up the interpreter's
// lock. `at::native::is_neg` takes a handle as long as that points to a pointer to the tensor.
IsNegated find_is_negated() {
  const Tensor probe = allocate({1}, ScalarType::Float);
  const Tensor alias = alias_of(probe.get());
  if (alias.get() == probe.get() || std::memcmp(alias.get(), probe.get(), sizeof(void*)) != 0) {
    return nullptr;
  }
  return reinterpret_cast<IsNegated>(dlsym(RTLD_DEFAULT, "_ZN2at6native6is_negERKNS_6TensorE"));
}

bool may_be_negated(AtenTensorHandle tensor) {
  static const IsNegated is_negated = find_is_negated();
  return is_negated == nullptr || !may_use_private_symbols() || is_negated(tensor);
}

ScalarType known_type(std::int32_t code) {
  using enum ScalarType;
  static const std::array types{
      std::pair{aoti_torch_dtype_int64(), Long},  std::pair{aoti_torch_dtype_float32(), Float},
      std::pair{aoti_torch_dtype_int32(), Int},   std::pair{aoti_torch_dtype_bfloat16(), BFloat16},
      std::pair{aoti_torch_dtype_uint8(), Byte},  std::pair{aoti_torch_dtype_float16(), Half},
      std::pair{aoti_torch_dtype_int16(), Short}, std::pair{aoti_torch_dtype_float64(), Double}};
  for (const auto& [own, type] : types) {
    if (own == code) return type;
  }
  return Undefined;
}

[[noreturn]] void report_lost(const char* name, Shape sizes, const std::string& cause) {
  std::string shape;
  for (const std::int64_t size : sizes) shape += (shape.empty() ? "" : ", ") + std::to_string(size);
  throw LostValues(std::string(name) + " of shape [" + shape + "] has no values to read: " + cause);
}

struct Stored {
  TensorMemory memory;
  bool has_memory;
};

std::optional<Stored> stored_in(AtenTensorHandle tensor, const char* name) {
  static const std::int32_t cpu = aoti_torch_device_type_cpu();
  static const std::int32_t strided = aoti_torch_layout_strided();
  const auto get = [&]<class Value>(AOTITorchError (*getter)(AtenTensorHandle, Value*),
                                    Value& value) {
    return getter(tensor, &value) == AOTI_TORCH_SUCCESS;
  };
  std::int32_t device = 0;
  std::int32_t layout = 0;
  std::int32_t type = 0;
  std::int64_t dims = 0;
  std::int64_t* sizes = nullptr;
  std::int64_t* strides = nullptr;
  std::int64_t offset = 0;
  std::int64_t bytes = 0;
  // A nested tensor has no sizes, and a transform's wrapper no storage.
  if (!get(aoti_torch_get_device_type, device) || device != cpu ||
      !get(aoti_torch_get_layout, layout) || layout != strided ||
      !get(aoti_torch_get_dtype, type) || !get(aoti_torch_get_dim, dims) ||
      !get(aoti_torch_get_sizes, sizes) || !get(aoti_torch_get_strides, strides) ||
      !get(aoti_torch_get_storage_offset, offset) || !get(aoti_torch_get_storage_size, bytes)) {
    return std::nullopt;
  }
  TensorMemory memory{nullptr, known_type(type), Shape(sizes, dims), Shape(strides, dims)};
  bool is_empty = false;
  std::int64_t last = offset;
  for (std::int64_t dim = 0; dim < dims; ++dim) {
    is_empty = is_empty || sizes[dim] == 0;
    last += (sizes[dim] - 1) * strides[dim];
  }
  const auto element = static_cast<std::int64_t>(aoti_torch_dtype_element_size(type));
  if (!is_empty && (last + 1) * element > bytes) {
    report_lost(name, memory.sizes,
                "its storage was resized to " + std::to_string(bytes) + " bytes, and it needs " +
                    std::to_string((last + 1) * element));
  }
  if (!get(torch_get_const_data_ptr, memory.data)) return std::nullopt;
  // PyTorch adds a view's offset even to a null pointer.
  return Stored{memory, is_empty || std::bit_cast<std::int64_t>(memory.data) != offset * element};
}

Tensor without_negative_bit(const Tensor& tensor) {
  std::array stack{torch::stable::detail::from(tensor)};
  TORCH_ERROR_CODE_CHECK(
      torch_call_dispatcher("aten::resolve_neg", "", stack.data(), TORCH_ABI_VERSION));
  return torch::stable::detail::to<Tensor>(stack[0]);
}

Values required_values(AtenTensorHandle tensor, const char* name) {
  std::optional<Values> values = values_of(tensor, name);
  if (!values) refuse(std::string(name) + ": must be a plain tensor on the CPU");
  return *std::move(values);
}

}  // namespace

std::optional<Values> values_of(AtenTensorHandle tensor, const char* name) {
  const std::optional<Stored> own = stored_in(tensor, name);
  if (!own) return std::nullopt;
  if (own->has_memory && !may_be_negated(tensor)) return Values{own->memory};

  const Tensor given = alias_of(tensor);
  const Tensor result = own->has_memory ? without_negative_bit(given) : torch::stable::clone(given);
  const std::optional<Stored> copied = stored_in(result.get(), name);
  if (!copied || !copied->has_memory) report_lost(name, own->memory.sizes, "it has no memory");
  if (copied->memory.data == own->memory.data) return Values{own->memory};
  return Values{copied->memory, result};
}

void resolve(Tensor& tensor, const char* name) {
  if (OptionalTensor copy = required_values(tensor.get(), name).copy) tensor = *std::move(copy);
}

TensorMemory require_resolved(AtenTensorHandle tensor, const char* name) {
  const Values values = required_values(tensor, name);
  if (values.copy) {
    refuse(std::string(name) +
           " is a lazily negated or zero tensor, and cannot be written: use its clone()");
  }
  return values.memory;
}

Shape sizes_of(AtenTensorHandle tensor) {
  std::int64_t dims = 0;
  std::int64_t* sizes = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dim(tensor, &dims));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_sizes(tensor, &sizes));
  return {sizes, static_cast<std::size_t>(dims)};
}

void allow_private_symbols(bool allowed) { private_symbols_allowed = allowed; }
bool may_use_private_symbols() { return private_symbols_allowed.load(std::memory_order_relaxed); }

}  // namespace bagjit::python
