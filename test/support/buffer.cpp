#include "support/buffer.hpp"

#include <sys/mman.h>

#include <algorithm>

#include "support/check.hpp"

namespace bagjit::test {
namespace {

constexpr std::int64_t page = 4096;

std::int64_t index_bytes(IndexType type) { return std::int64_t{2} << static_cast<int>(type); }

}  // namespace

void Buffer::map(std::int64_t bytes) {
  const std::int64_t usable = (bytes / page + 1) * page;
  const std::int64_t mapped = usable + 2 * page;
  void* start =
      mmap(nullptr, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(start != MAP_FAILED, "cannot map ", mapped, " bytes");
  mapping_ = {static_cast<std::byte*>(start), [mapped](std::byte* at) { munmap(at, mapped); }};
  pages_ = {mapping_.get() + page, static_cast<std::size_t>(usable)};
  require(mprotect(pages_.data(), usable, PROT_READ | PROT_WRITE) == 0, "mprotect failed");
  data_ = pages_.data();
  size_ = bytes;
}

Buffer Buffer::untouched(std::int64_t bytes) {
  Buffer buffer;
  buffer.map(bytes);
  madvise(buffer.pages_.data(), buffer.pages_.size(), MADV_NOHUGEPAGE);
  return buffer;
}

Buffer::Buffer(std::int64_t bytes, Placement placement) {
  map(bytes);
  std::memset(pages_.data(), std::to_integer<int>(canary), pages_.size());
  if (placement == Placement::before_guard) data_ += std::ssize(pages_) - bytes;
  if (placement == Placement::odd_address) data_ += 1;
}

void Buffer::seal() const {
  require(mprotect(pages_.data(), pages_.size(), PROT_READ) == 0, "mprotect failed");
}

void Buffer::check_margins() const {
  const std::size_t before = data_ - pages_.data();
  require(is_untouched(pages_.first(before)), "a byte before the buffer was written");
  require(is_untouched(pages_.subspan(before + size_)), "a byte after the buffer was written");
}

bool is_untouched(std::span<const std::byte> bytes) {
  return bytes.empty() ||
         (bytes[0] == canary && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0);
}

IndexArray::IndexArray(const std::vector<std::int64_t>& values, IndexType type, Placement placement)
    : buffer_(std::ssize(values) * index_bytes(type), placement),
      view_(buffer_.data(), type, std::ssize(values)) {
  for (std::int64_t i = 0; i < view_.size; ++i) {
    std::memcpy(buffer_.data() + i * index_bytes(type), &values[i], index_bytes(type));
  }
  buffer_.seal();
}

}  // namespace bagjit::test
