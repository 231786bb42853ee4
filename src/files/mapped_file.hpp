// A safetensors file in memory.
#pragma once

#include <memory>
#include <string>

#include "files/descriptor.hpp"
#include "files/safetensors.hpp"

namespace bagjit::safetensors {

// On a cache line, and on huge pages if it is large. Those take memory only once they are written.
std::shared_ptr<void> zeroed_memory(std::size_t bytes);
// Copies, and gives back the source's memory as it goes.
void move_bytes(void* target, const void* source, std::size_t bytes) noexcept;

// Memory that starts with some of a file's bytes, and goes on with zeros.
struct Room {
  void allow_writes();  // as in MappedFile

  std::shared_ptr<void> memory{};
  std::span<std::byte> read_only{};
};

// Addresses that take no memory, and that nothing may touch.
std::shared_ptr<void> reserved_addresses(std::size_t bytes);

class OpenFile;

struct MappedFile : Contents {
  // Reads some bytes of a file that was only reserved.
  void fill(std::span<const std::byte> bytes) const;
  // A mapping is read-only until this is called. A page that is then written becomes the process's
  // own, and the file stays as it is.
  void allow_writes();
  // Gives back the memory of bytes that will not be read again.
  static void discard(const void* start, std::size_t bytes);
  // A mapping's pages stay shared there. The bytes must not be read here again.
  [[nodiscard]] Room move_to_room(const void* start, std::size_t bytes, std::size_t room) const;

  std::shared_ptr<const void> pages;  // the tensors point into them
  std::size_t read_only_bytes = 0;
  std::shared_ptr<const files::Descriptor> mapped_from{};  // which `move_to_room` needs
  std::shared_ptr<const OpenFile> unread{};                // which `fill` needs
};

// These throw Error or std::system_error, which do not name the path.
class OpenFile {
 public:
  explicit OpenFile(const std::string& path);

  [[nodiscard]] MappedFile map() const;
  [[nodiscard]] std::shared_ptr<const files::Descriptor> duplicate() const;
  // A copy, on huge pages if it is large.
  [[nodiscard]] MappedFile read() const;
  [[nodiscard]] std::map<std::string, std::string> read_metadata() const;
  // With addresses for the whole file, of which only the header has been read.
  [[nodiscard]] MappedFile reserve() &&;

  [[nodiscard]] int descriptor() const { return file_; }
  [[nodiscard]] std::size_t size() const { return size_; }
  void read_into(void* memory, std::size_t offset, std::size_t size) const;

 private:
  [[nodiscard]] std::size_t read_header_length() const;

  files::Descriptor file_;
  std::size_t size_ = 0;
};

// In read-only pages. Throws Error, with the path and the cause.
MappedFile map_file(const std::string& path);

}  // namespace bagjit::safetensors
