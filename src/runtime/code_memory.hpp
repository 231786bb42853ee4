// Pages of machine code: never writable and executable at once, and private across fork().
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace bagjit {

class CodeMemory {
 public:
  CodeMemory() = default;
  CodeMemory(const CodeMemory&) = delete;
  CodeMemory& operator=(const CodeMemory&) = delete;
  ~CodeMemory();

  // Returns 0, or the errno with which the system refused.
  int load(std::span<const std::uint8_t> code);

  [[nodiscard]] void* start() const { return start_; }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  void* start_ = nullptr;
  std::size_t bytes_ = 0;
};

}  // namespace bagjit
