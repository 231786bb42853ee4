#include <sys/mman.h>

#include <cstdint>
#include <utility>

#include "bagjit/runtime.hpp"
#include "kernel/fail.hpp"
#include "kernel/integers.hpp"

namespace bagjit {
namespace {

constexpr std::size_t huge_page = std::size_t{2} << 20;

std::size_t whole_pages(std::size_t bytes) { return (bytes + huge_page - 1) & ~(huge_page - 1); }

}  // namespace

TableMemory::TableMemory(std::size_t bytes) {
  if (bytes == 0) return;
  if (bytes > PTRDIFF_MAX / 2)
    fail(ErrorCode::too_large, "bytes = %zu: no table is so large", bytes);
  // One page more than is needed, so that an aligned range lies inside; the rest goes back.
  const std::size_t kept = whole_pages(bytes);
  void* mapped =
      mmap(nullptr, kept + huge_page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED)
    fail(ErrorCode::out_of_memory, "cannot map a table of %zu bytes", bytes);
  const auto address = reinterpret_cast<std::uintptr_t>(mapped);
  const std::size_t before = whole_pages(address) - address;
  data_ = advance(mapped, static_cast<std::int64_t>(before));
  bytes_ = bytes;
  if (before != 0) munmap(mapped, before);
  munmap(advance(data_, static_cast<std::int64_t>(kept)), huge_page - before);
  madvise(data_, kept, MADV_HUGEPAGE);  // if it is refused, ordinary pages serve
}

TableMemory::TableMemory(TableMemory&& other) noexcept { *this = std::move(other); }

TableMemory& TableMemory::operator=(TableMemory&& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(bytes_, other.bytes_);
  return *this;
}

TableMemory::~TableMemory() {
  if (data_ != nullptr) munmap(data_, whole_pages(bytes_));
}

}  // namespace bagjit
