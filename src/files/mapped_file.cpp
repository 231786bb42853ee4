#include "files/mapped_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "bagjit/runtime.hpp"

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

// Without O_NONBLOCK, opening a pipe would wait for its writer.
OpenFile::OpenFile(const std::string& path)
    : file_(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC)) {
  struct stat status {};
  files::require_success(fstat(file_, &status) == 0);
  if (S_ISDIR(status.st_mode)) throw std::system_error(EISDIR, std::generic_category());
  if (!S_ISREG(status.st_mode))
    throw Error(ErrorCode::file_system, "must be a regular file, since it is mapped");
  size_ = status.st_size;
}

MappedFile OpenFile::map(bool writable) const {
  if (size_ == 0) return parsed(nullptr, 0);
  void* const pages = mmap(nullptr, size_, PROT_READ | (writable ? PROT_WRITE : 0),
                           MAP_PRIVATE | MAP_NORESERVE, file_, 0);
  files::require_success(pages != MAP_FAILED);
  return parsed({pages, [size = size_](void* start) { munmap(start, size); }}, size_);
}

MappedFile OpenFile::read() const {
  const std::shared_ptr<void> memory = allocate(size_);
  auto* const bytes = static_cast<char*>(memory.get());
  for (std::size_t done = 0; done < size_;) {
    const ssize_t count = files::uninterrupted(
        [&] { return pread(file_, bytes + done, size_ - done, static_cast<off_t>(done)); });
    files::require_success(count >= 0);
    if (count == 0) throw FormatError("the file was truncated while it was read");
    done += count;
  }
  return parsed(memory, size_);
}

// In pieces, since other threads' page faults may wait for each.
void OpenFile::fetch(const MappedFile& mapping) const {
  constexpr int populate_read = 22;  // MADV_POPULATE_READ, which Linux before 5.14 refuses
  constexpr std::size_t piece = 2 << 20;
  auto* const pages = static_cast<char*>(const_cast<void*>(mapping.pages.get()));
  for (std::size_t done = 0; done < size_; done += piece)
    madvise(pages + done, std::min(piece, size_ - done), populate_read);
}

MappedFile map_file(const std::string& path) {
  return files::about_file("", path, [&] { return OpenFile(path).map(false); });
}

}  // namespace bagjit::safetensors
