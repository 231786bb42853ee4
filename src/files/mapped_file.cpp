#include "files/mapped_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>

#include <array>

#include "bagjit/runtime.hpp"
#include "kernel/integers.hpp"

namespace bagjit::safetensors {
namespace {

constexpr std::size_t least_on_huge_pages = 2 << 20;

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

MappedFile OpenFile::read() const {
  static_cast<void>(read_header_length());  // so that a large file of another kind is not read
  const std::shared_ptr<void> memory = allocate(size_);
  read_into(memory.get(), 0, size_);
  return parsed(memory, size_);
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
    const ssize_t count = files::uninterrupted(
        [&] { return pread(file_, bytes + done, size - done, static_cast<off_t>(offset + done)); });
    files::require_success(count >= 0);
    if (count == 0) throw FormatError("the file was truncated while it was read");
    done += count;
  }
}

MappedFile map_file(const std::string& path) {
  return files::about_file("", path, [&] { return OpenFile(path).map(); });
}

}  // namespace bagjit::safetensors
