// The reader either refuses a file with FormatError, or gives tensors that lie inside it.
#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "files/safetensors.hpp"

namespace {

namespace safetensors = bagjit::safetensors;

bool is_sound(const safetensors::Tensor& tensor, std::span<const std::byte> file) {
  const auto* end = file.data() + file.size();
  if (!tensor.data.empty() &&
      (tensor.data.data() < file.data() || tensor.data.data() > end ||
       tensor.data.size() > static_cast<std::size_t>(end - tensor.data.data()))) {
    return false;
  }
  const std::size_t each = safetensors::element_bytes(tensor.dtype);
  const auto elements = static_cast<unsigned __int128>(tensor.elements());
  return std::ranges::all_of(tensor.shape, [](auto extent) { return extent >= 0; }) &&
         (each == 0 || elements * each == tensor.data.size());
}

void read(std::span<const std::byte> file) {
  try {
    for (const auto& [name, tensor] : safetensors::parse(file).tensors) {
      if (!is_sound(tensor, file)) std::abort();
    }
  } catch (const safetensors::FormatError&) {
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  read(std::as_bytes(std::span(data, size)));

  // Again with a true length in front, so that mutations reach the header: it is the first line.
  const std::uint64_t header = std::find(data, data + size, '\n') - data;
  std::vector<std::uint8_t> file(sizeof header + size);
  std::memcpy(file.data(), &header, sizeof header);
  std::copy(data, data + size, file.begin() + sizeof header);
  read(std::as_bytes(std::span(file)));
  return 0;
}
