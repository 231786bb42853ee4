#include "files/mapped_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "bagjit/runtime.hpp"
#include "files/progress.hpp"
#include "kernel/integers.hpp"

namespace bagjit::safetensors {
namespace {

constexpr std::size_t least_on_huge_pages = 2 << 20;
constexpr std::size_t most_read_at_once = 16 << 20;

MappedFile parsed(const std::shared_ptr<const void>& pages, std::size_t size) {
  return {parse({static_cast<const std::byte*>(pages.get()), size}), pages};
}

std::shared_ptr<void> allocate(std::size_t size) {
  if (size >= least_on_huge_pages) {
    const auto memory = std::make_shared<TableMemory>(size);
    return {memory, memory->data()};
  }
  constexpr std::align_val_t line{64};
  return {operator new(size, line), [](void* start) { operator delete(start, line); }};
}

}  // namespace

std::shared_ptr<void> zeroed_memory(std::size_t bytes) {
  std::shared_ptr<void> memory = allocate(bytes);
  if (bytes < least_on_huge_pages) std::memset(memory.get(), 0, bytes);
  return memory;
}

// Each step ends with one of the source's huge pages, so that none is split.
void move_bytes(void* target, const void* source, std::size_t bytes) noexcept {
  for (std::size_t done = 0; done < bytes;) {
    const char* const from = static_cast<const char*>(source) + done;
    const std::size_t into_page = reinterpret_cast<std::uintptr_t>(from) % least_on_huge_pages;
    const std::size_t step = std::min(bytes - done, least_on_huge_pages - into_page);
    std::memcpy(static_cast<char*>(target) + done, from, step);
    MappedFile::discard(from, step);
    done += step;
  }
}

std::shared_ptr<void> reserved_addresses(std::size_t bytes) {
  const std::size_t size = std::max<std::size_t>(bytes, 1);
  void* const all = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  files::require_success(all != MAP_FAILED);
  return {all, [size](void* start) { munmap(start, size); }};
}

void MappedFile::fill(std::span<const std::byte> bytes) const {
  if (bytes.empty()) return;
  auto* const start = const_cast<std::byte*>(bytes.data());
  const std::size_t before = reinterpret_cast<std::uintptr_t>(start) % getpagesize();
  files::require_success(mprotect(start - before, before + bytes.size(), PROT_READ | PROT_WRITE) ==
                         0);
  if (bytes.size() >= least_on_huge_pages)
    madvise(start - before, before + bytes.size(), MADV_HUGEPAGE);
  unread->read_into(start, start - static_cast<const std::byte*>(pages.get()), bytes.size());
}

void Room::allow_writes() {
  if (read_only.empty()) return;
  files::require_success(mprotect(read_only.data(), read_only.size(), PROT_READ | PROT_WRITE) == 0);
  read_only = {};
}

Room MappedFile::move_to_room(const void* start, std::size_t bytes, std::size_t room) const {
  const std::size_t page = getpagesize();
  if (mapped_from == nullptr || bytes < page) {
    Room own{zeroed_memory(room)};
    move_bytes(own.memory.get(), start, bytes);
    return own;
  }
  const std::size_t offset =
      static_cast<const char*>(start) - static_cast<const char*>(pages.get());
  const std::size_t before = offset % page;
  const std::size_t size = before + room;
  void* const all = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  files::require_success(all != MAP_FAILED);
  const std::shared_ptr<void> owner(all, [size](void* first) { munmap(first, size); });
  const std::span shared(static_cast<std::byte*>(all), (before + bytes) / page * page);
  files::require_success(mmap(all, shared.size(), PROT_READ,
                              MAP_PRIVATE | MAP_NORESERVE | MAP_FIXED, *mapped_from,
                              static_cast<off_t>(offset - before)) != MAP_FAILED);
  const std::size_t done = shared.size() - before;
  std::memcpy(std::to_address(shared.end()), static_cast<const char*>(start) + done, bytes - done);
  return {{owner, shared.data() + before}, shared};
}

void MappedFile::allow_writes() {
  if (read_only_bytes == 0) return;
  files::require_success(
      mprotect(const_cast<void*>(pages.get()), read_only_bytes, PROT_READ | PROT_WRITE) == 0);
  read_only_bytes = 0;
}

void MappedFile::discard(const void* start, std::size_t bytes) {
  const std::size_t page = getpagesize();
  const std::size_t before = -reinterpret_cast<std::uintptr_t>(start) % page;
  if (bytes < before + page) return;
  madvise(advance(const_cast<void*>(start), static_cast<std::int64_t>(before)),
          (bytes - before) / page * page, MADV_DONTNEED);
}

// Without O_NONBLOCK, opening a pipe would wait for its writer.
OpenFile::OpenFile(const std::string& path)
    : file_(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC)) {
  const struct stat status = file_.status();
  if (S_ISDIR(status.st_mode)) throw std::system_error(EISDIR, std::generic_category());
  if (!S_ISREG(status.st_mode)) throw Error(ErrorCode::file_system, "must be a regular file");
  size_ = status.st_size;
}

MappedFile OpenFile::map() const {
  if (size_ == 0) return parsed(nullptr, 0);
  void* const pages = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE | MAP_NORESERVE, file_, 0);
  files::require_success(pages != MAP_FAILED);
  MappedFile file = parsed({pages, [size = size_](void* start) { munmap(start, size); }}, size_);
  file.read_only_bytes = size_;
  return file;
}

std::shared_ptr<const files::Descriptor> OpenFile::duplicate() const {
  return std::make_shared<files::Descriptor>(fcntl(file_, F_DUPFD_CLOEXEC, 0));
}

MappedFile OpenFile::read() const {
  static_cast<void>(read_header_length());  // so that a large file of another kind is not read
  const std::shared_ptr<void> memory = allocate(size_);
  read_into(memory.get(), 0, size_);
  return parsed(memory, size_);
}

MappedFile OpenFile::reserve() && {
  const std::size_t header = length_bytes + read_header_length();
  MappedFile file{{}, reserved_addresses(size_)};
  const std::span all(static_cast<const std::byte*>(file.pages.get()), size_);
  file.unread = std::make_shared<OpenFile>(std::move(*this));
  file.fill(all.first(header));
  // A longer one, which someone has just written, would lead past what was read.
  if (length_bytes + header_length(all.data(), all.size()) != header)
    throw FormatError("the file changed while it was read");
  static_cast<Contents&>(file) = parse(all);
  return file;
}

std::map<std::string, std::string> OpenFile::read_metadata() const {
  std::string header(read_header_length(), 0);
  read_into(header.data(), length_bytes, header.size());
  return metadata_in(header);
}

std::size_t OpenFile::read_header_length() const {
  std::array<char, length_bytes> start{};
  read_into(start.data(), 0, std::min(size_, length_bytes));
  return header_length(start.data(), size_);
}

void OpenFile::read_into(void* memory, std::size_t offset, std::size_t size) const {
  auto* const bytes = static_cast<char*>(memory);
  for (std::size_t done = 0; done < size;) {
    const std::size_t step = std::min(size - done, most_read_at_once);
    const ssize_t count = files::uninterrupted(
        [&] { return pread(file_, bytes + done, step, static_cast<off_t>(offset + done)); });
    files::require_success(count >= 0);
    if (count == 0) throw FormatError("the file was truncated while it was read");
    done += count;
    files::note_progress(count);
  }
}

MappedFile map_file(const std::string& path) {
  return files::about_file("", path, [&] { return OpenFile(path).map(); });
}

}  // namespace bagjit::safetensors
