// An array of zeros: on huge pages if it is large, and without wasting one if it is not.
#pragma once

#include <cstdint>
#include <memory>

#include "bagjit/runtime.hpp"

namespace bagjit {

template <class T>
class Zeroed {
 public:
  // With `borrowed` it is that memory instead, as it stands.
  explicit Zeroed(std::int64_t size, void* borrowed = nullptr)
      : size_(size), data_(static_cast<T*>(borrowed)) {
    if (data_ != nullptr) return;
    if (bytes() >= least_on_huge_pages) {
      large_ = TableMemory(bytes());
    } else {
      small_ = std::make_unique<T[]>(size);
    }
    data_ = small_ != nullptr ? small_.get() : static_cast<T*>(large_.data());
  }

  [[nodiscard]] T& operator[](std::int64_t i) const { return data_[i]; }
  [[nodiscard]] T* data() const { return data_; }
  [[nodiscard]] std::int64_t size() const { return size_; }
  [[nodiscard]] std::size_t bytes() const { return size_ * sizeof(T); }

 private:
  static constexpr std::size_t least_on_huge_pages = 4 << 20;

  std::int64_t size_;
  T* data_;
  std::unique_ptr<T[]> small_;
  TableMemory large_;
};

}  // namespace bagjit
