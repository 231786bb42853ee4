#include "result_bits.hpp"

#include <bit>
#include <cstdint>
#include <cstring>
#include <iomanip>
#include <map>
#include <sstream>

namespace bagjit::cli {
namespace {

using safetensors::Tensor;

// A tensor's elements as bits.
class Elements {
 public:
  explicit Elements(const Tensor& tensor)
      : data_(tensor.data.data()), bytes_(safetensors::element_bytes(tensor.dtype)) {
    const std::map<std::string, std::uint64_t> infinities{
        {"BF16", 0x7f80}, {"F16", 0x7c00}, {"F32", 0x7f800000}, {"F64", 0x7ff0000000000000}};
    if (!infinities.contains(tensor.dtype)) return;
    infinity_ = infinities.at(tensor.dtype);
    magnitude_ = (std::uint64_t{1} << (8 * bytes_ - 1)) - 1;
  }

  std::uint64_t operator[](std::int64_t i) const {
    const std::uint64_t bits = bytes_ == 1   ? load<std::uint8_t>(i)
                               : bytes_ == 2 ? load<std::uint16_t>(i)
                               : bytes_ == 4 ? load<std::uint32_t>(i)
                                             : load<std::uint64_t>(i);
    return (bits & magnitude_) > infinity_ ? magnitude_ : bits;
  }

 private:
  template <class Word>
  [[nodiscard]] std::uint64_t load(std::int64_t i) const {
    Word word = 0;
    std::memcpy(&word, data_ + i * sizeof word, sizeof word);
    return word;
  }

  const std::byte* data_;
  std::size_t bytes_;
  std::uint64_t infinity_ = 0;
  std::uint64_t magnitude_ = 0;  // every bit but the sign; 0 for integers
};

std::string hex(std::uint64_t bits, int digits) {
  std::ostringstream text;
  text << std::hex << std::setfill('0') << std::setw(digits) << bits;
  return text.str();
}

}  // namespace

std::string checksum(const safetensors::Contents& result) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const auto& [name, tensor] : result.tensors) {
    const Elements elements(tensor);
    for (std::int64_t i = 0, count = tensor.elements(); i < count; ++i) {
      hash = (std::rotl(hash, 23) ^ elements[i]) * 0x9e3779b97f4a7c15;
    }
  }
  return hex(hash, 16);
}

std::optional<std::string> find_difference(const safetensors::Contents& result,
                                           const safetensors::Contents& expected) {
  for (const auto& [name, tensor] : result.tensors) {
    const Tensor& other = expected.tensors.at(name);
    if (tensor.shape != other.shape) return name + " has another shape";
    const Elements got(tensor);
    const Elements wanted(other);
    for (std::int64_t i = 0, count = tensor.elements(); i < count; ++i) {
      if (got[i] != wanted[i]) {
        return "element " + std::to_string(i) + " of " + name + " is 0x" + hex(got[i], 1) +
               ", not 0x" + hex(wanted[i], 1);
      }
    }
  }
  return std::nullopt;
}

}  // namespace bagjit::cli
