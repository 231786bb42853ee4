// Memory that catches what sanitizers cannot see inside generated code.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <vector>

#include "bagjit/views.hpp"

namespace bagjit::test {

enum class Placement : std::uint8_t {
  before_guard,  // the byte after the last one faults
  after_guard,   // the byte before the first one faults
  odd_address,
};

// Fills every byte that nothing has written. It reads as a huge float or as NaN.
inline constexpr std::byte canary{0xfd};

// Bytes between two inaccessible pages.
class Buffer {
 public:
  Buffer() = default;
  Buffer(std::int64_t bytes, Placement placement);

  // Zeros that take no memory until they are written. They start at a guard page.
  static Buffer untouched(std::int64_t bytes);

  // Typed arrays keep their alignment, wherever they are asked to be.
  template <class T>
  static Buffer of(const std::vector<T>& values, Placement placement) {
    const std::span source = std::as_bytes(std::span(values));
    Buffer buffer(std::ssize(source), aligned(placement));
    if (!source.empty()) std::memcpy(buffer.data(), source.data(), source.size());
    return buffer;
  }
  static Placement aligned(Placement placement) {
    return placement == Placement::odd_address ? Placement::before_guard : placement;
  }

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::int64_t size() const { return size_; }
  template <class T>
  [[nodiscard]] std::span<T> as() const {
    return {reinterpret_cast<T*>(data_), size_ / sizeof(T)};
  }

  // From now on a write faults, even one that puts the old value back.
  void seal() const;
  // Checks the bytes that share a page with the data.
  void check_margins() const;

 private:
  void map(std::int64_t bytes);

  std::shared_ptr<std::byte> mapping_;
  std::span<std::byte> pages_;
  std::byte* data_ = nullptr;
  std::int64_t size_ = 0;
};

bool is_untouched(std::span<const std::byte> bytes);

// Read-only integers of any index type.
class IndexArray {
 public:
  IndexArray() = default;
  IndexArray(const std::vector<std::int64_t>& values, IndexType type, Placement placement);

  [[nodiscard]] Indices view() const { return view_; }

 private:
  Buffer buffer_;
  Indices view_;
};

}  // namespace bagjit::test
