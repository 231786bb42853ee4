// The arrays of one fuzzed call. Each ends at an inaccessible page, which generated code cannot
// cross unnoticed, and starts after memory that AddressSanitizer guards.
#pragma once

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "bagjit/bagjit.h"

namespace fuzz {

inline void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "violated: %s (last error: %s)\n", what, bagjit_last_error());
  std::abort();
}

enum class Role {
  input,   // never changes
  state,   // changes only when the call succeeds
  output,  // may be partly written by a call that fails
};

// Where an array's floats are. A quantized or integer array has none.
struct Floats {
  bagjit_format format = -1;
  std::int64_t rows = 0;
  std::int64_t width = 0;
  std::int64_t stride = 0;

  [[nodiscard]] int size() const {
    constexpr int sizes[] = {4, 2, 2, 8};
    return format >= 0 && format <= BAGJIT_FORMAT_FP64 ? sizes[format] : 0;
  }
  [[nodiscard]] std::uint64_t infinity() const {
    constexpr std::uint64_t bits[] = {0x7f800000, 0x7f80, 0x7c00, 0x7ff0000000000000};
    return size() != 0 ? bits[format] : 0;
  }
  // Replaces the bits of each with change(bits).
  template <class Change>
  void transform(std::uint8_t* data, Change change) const {
    if (size() == 2) transform_as<std::uint16_t>(data, change);
    if (size() == 4) transform_as<std::uint32_t>(data, change);
    if (size() == 8) transform_as<std::uint64_t>(data, change);
  }
  template <class Bits, class Change>
  void transform_as(std::uint8_t* data, Change change) const {
    for (std::int64_t row = 0; row < rows; ++row) {
      for (std::int64_t column = 0; column < width; ++column) {
        std::uint8_t* place = data + row * stride + column * sizeof(Bits);
        Bits bits = 0;
        std::memcpy(&bits, place, sizeof bits);
        bits = static_cast<Bits>(change(bits));
        std::memcpy(place, &bits, sizeof bits);
      }
    }
  }
};

class Buffers {
 public:
  static constexpr std::size_t capacity = 1 << 20;

  Buffers() = default;
  Buffers(const Buffers&) = delete;
  ~Buffers() {
    for (const Buffer& buffer : buffers_) ASAN_POISON_MEMORY_REGION(buffer.data, buffer.bytes);
  }

  std::uint8_t* add(std::size_t bytes, Role role, const Floats& floats = {}) {
    require(bytes <= capacity, "the fuzzer's array fits its slot");
    std::uint8_t* data = slot_end(buffers_.size()) - bytes;
    ASAN_UNPOISON_MEMORY_REGION(data, bytes);
    buffers_.push_back({data, bytes, role, floats, {}});
    return data;
  }

  void remember() {
    for (Buffer& buffer : buffers_) buffer.before.assign(buffer.data, buffer.data + buffer.bytes);
  }

  // Checks that the call kept to each array's role, and returns all that it may have written.
  std::vector<std::uint8_t> results(bool succeeded) {
    std::vector<std::uint8_t> all;
    for (const Buffer& buffer : buffers_) {
      if (buffer.role == Role::input || (buffer.role == Role::state && !succeeded)) {
        require(std::equal(buffer.before.begin(), buffer.before.end(), buffer.data),
                "inputs never change, nor does state after an error");
      } else if (succeeded) {
        // A NaN's sign and payload may differ between instruction sets.
        const std::uint64_t infinity = buffer.floats.infinity();
        const std::uint64_t magnitude = infinity | (infinity - 1);
        buffer.floats.transform(buffer.data, [=](std::uint64_t bits) {
          return (bits & magnitude) > infinity ? magnitude : bits;
        });
        all.insert(all.end(), buffer.data, buffer.data + buffer.bytes);
      }
    }
    return all;
  }

 private:
  struct Buffer {
    std::uint8_t* data;
    std::size_t bytes;
    Role role;
    Floats floats;
    std::vector<std::uint8_t> before;
  };

  static std::uint8_t* slot_end(std::size_t index) {
    static std::vector<std::uint8_t*> ends;
    if (index == ends.size()) {
      void* slot = mmap(nullptr, 2 * capacity, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      require(mprotect(slot, capacity, PROT_READ | PROT_WRITE) == 0, "a slot can be mapped");
      ASAN_POISON_MEMORY_REGION(slot, capacity);
      ends.push_back(static_cast<std::uint8_t*>(slot) + capacity);
    }
    return ends[index];
  }

  std::vector<Buffer> buffers_;
};

}  // namespace fuzz
