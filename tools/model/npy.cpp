#include "npy.hpp"

#include <fcntl.h>
#include <sys/mman.h>

#include <charconv>
#include <cstring>
#include <map>

#include "files/descriptor.hpp"

namespace bagjit::tool {
namespace {

using files::FormatError;

constexpr std::string_view npy_magic = "\x93NUMPY";

// What follows a key of the header, which is a dictionary in Python's syntax.
std::string_view after_key(std::string_view header, const std::string& key) {
  const std::size_t place = header.find('\'' + key + "':");
  if (place == std::string_view::npos) throw FormatError("its .npy header lacks " + key);
  header.remove_prefix(place + key.size() + 3);
  return header.substr(std::min(header.find_first_not_of(' '), header.size()));
}

std::string npy_dtype(std::string_view text) {
  const std::map<std::string_view, const char*> known{
      {"'<f2'", "F16"}, {"'<f4'", "F32"}, {"'<f8'", "F64"}, {"'|u1'", "U8"},
      {"'<i4'", "I32"}, {"'<u4'", "U32"}, {"'<i8'", "I64"}, {"'<u8'", "U64"}};
  if (const auto found = known.find(text.substr(0, 5)); found != known.end()) return found->second;
  throw FormatError("its type is " +
                    safetensors::quoted(std::string(text.substr(0, text.find(',')))) +
                    ": must be little-endian floats, uint8, or integers of 32 or 64 bits");
}

std::vector<std::int64_t> npy_shape(std::string_view text) {
  std::vector<std::int64_t> shape;
  for (bool is_sound = text.starts_with('('); is_sound;) {
    text.remove_prefix(std::min(text.find_first_not_of(", ", shape.empty() ? 1 : 0), text.size()));
    if (text.starts_with(')')) return shape;
    const auto [end, error] = std::from_chars(text.begin(), text.end(), shape.emplace_back());
    is_sound = error == std::errc() && shape.back() >= 0;
    text = {end, text.end()};
  }
  throw FormatError("the shape in its .npy header is damaged");
}

}  // namespace

MappedBytes::MappedBytes(const std::string& path) {
  const files::Descriptor file(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  if (!S_ISREG(file.status().st_mode))
    throw Error(ErrorCode::file_system, "must be a regular file");
  const std::size_t size = file.status().st_size;
  if (size == 0) return;
  void* const start = mmap(nullptr, size, PROT_READ, MAP_PRIVATE | MAP_NORESERVE, file, 0);
  files::require_success(start != MAP_FAILED);
  pages = {start, [size](void* first) { munmap(first, size); }};
  bytes = {static_cast<const char*>(start), size};
}

bool is_npy(std::string_view file) { return file.starts_with(npy_magic); }

InputArray parse_npy(std::string_view file) {
  if (!is_npy(file) || file.size() < 12 || file[6] < 1 || file[6] > 3)
    throw FormatError("it is not a .npy file of version 1, 2 or 3");
  const std::size_t start = file[6] == 1 ? 10 : 12;
  std::size_t length = 0;
  std::memcpy(&length, &file[8], start - 8);
  if (length > file.size() - start) throw FormatError("its .npy header is truncated");
  const std::string_view header = file.substr(start, length);
  InputArray array{{npy_dtype(after_key(header, "descr")), npy_shape(after_key(header, "shape")),
                    std::as_bytes(std::span(file.substr(start + length)))},
                   after_key(header, "fortran_order").starts_with("True")};
  std::size_t bytes = safetensors::element_bytes(array.dtype);
  bool overflows = false;
  for (const std::int64_t extent : array.shape)
    overflows |= __builtin_mul_overflow(bytes, extent, &bytes);
  if (overflows || bytes != array.data.size())
    throw FormatError("its size is not that of its shape: the file is truncated or damaged");
  return array;
}

}  // namespace bagjit::tool
