#include "dlpack.hpp"

namespace bagjit::python {

// The layouts of DLTensor and of the start of DLPackExchangeAPI. PyTorch's copy of their header is
// outside its stable ABI.
struct DlpackReader::Description {
  void* data;
  std::int32_t device_type, device_id, dims;
  std::uint8_t type_code, bits;
  std::uint16_t lanes;
  std::int64_t *sizes, *strides;
  std::uint64_t byte_offset;
};

struct DlpackReader::Exchange {
  std::uint32_t major_version, minor_version;
  void *previous, *allocate, *export_managed, *import_managed;
  Describe describe;
};

namespace {

constexpr std::int32_t cpu = 1;

ScalarType type_of(int code, int bits) {
  constexpr int integer = 0 << 8;
  constexpr int natural = 1 << 8;
  constexpr int floating = 2 << 8;
  constexpr int brain = 4 << 8;
  switch (code << 8 | bits) {
    case integer | 16:
      return ScalarType::Short;
    case integer | 32:
      return ScalarType::Int;
    case integer | 64:
      return ScalarType::Long;
    case natural | 8:
      return ScalarType::Byte;
    case floating | 16:
      return ScalarType::Half;
    case floating | 32:
      return ScalarType::Float;
    case floating | 64:
      return ScalarType::Double;
    case brain | 16:
      return ScalarType::BFloat16;
    default:
      return ScalarType::Undefined;
  }
}

}  // namespace

std::optional<DlpackReader> DlpackReader::of(PyObject* tensor_class) {
  const Object capsule(PyObject_GetAttrString(tensor_class, "__dlpack_c_exchange_api__"));
  const auto* exchange = static_cast<const Exchange*>(
      capsule ? PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api") : nullptr);
  PyErr_Clear();
  if (exchange == nullptr || exchange->major_version != 1 || exchange->describe == nullptr) {
    return std::nullopt;
  }
  return DlpackReader(exchange->describe);
}

std::optional<TensorMemory> DlpackReader::operator()(PyObject* tensor) const {
  Description found{};
  if (describe_(tensor, &found) != 0) {  // sparse or nested, for example
    PyErr_Clear();
    return std::nullopt;
  }
  if (found.device_type != cpu || found.lanes != 1) return std::nullopt;
  if (found.strides == nullptr && found.dims != 0) return std::nullopt;
  const auto dims = static_cast<std::size_t>(found.dims);
  return TensorMemory{static_cast<const std::byte*>(found.data) + found.byte_offset,
                      type_of(found.type_code, found.bits), Shape(found.sizes, dims),
                      Shape(found.strides, dims)};
}

}  // namespace bagjit::python
