#include "runtime/code_memory.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

namespace bagjit {

CodeMemory::~CodeMemory() {
  if (start_ != nullptr) munmap(start_, bytes_);
}

int CodeMemory::load(std::span<const std::uint8_t> code) {
  const auto page = static_cast<std::size_t>(getpagesize());
  const std::size_t bytes = (code.size() + page - 1) / page * page;
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return errno;
  std::memcpy(pages, code.data(), code.size());
  if (mprotect(pages, bytes, PROT_READ | PROT_EXEC) != 0) {
    const int refusal = errno;
    munmap(pages, bytes);
    return refusal;
  }
  start_ = pages;
  bytes_ = bytes;
  return 0;
}

}  // namespace bagjit
