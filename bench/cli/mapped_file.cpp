#include "mapped_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <system_error>

namespace bagjit::safetensors {
namespace {

std::shared_ptr<const void> map_pages(const std::string& path, std::size_t size) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) throw std::system_error(errno, std::generic_category(), path);
  void* pages = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  const int error = errno;
  close(descriptor);
  if (pages == MAP_FAILED) {
    throw std::system_error(error, std::generic_category(), "cannot map " + path);
  }
  return {pages, [size](void* start) { munmap(start, size); }};
}

}  // namespace

MappedFile map_file(const std::string& path) {
  std::error_code error;
  const std::size_t size = std::filesystem::file_size(path, error);
  if (error == std::errc::not_supported) {
    throw std::runtime_error(path + ": must be a regular file, since it is mapped");
  }
  if (error) throw std::system_error(error, path);
  const auto pages = size == 0 ? nullptr : map_pages(path, size);
  try {
    return {parse({static_cast<const std::byte*>(pages.get()), size}), pages};
  } catch (const FormatError& damage) {
    throw FormatError(path + ": " + damage.what());
  }
}

}  // namespace bagjit::safetensors
