#include "model/disk/changed_rows.hpp"

#include <cstring>

#include "files/mapped_file.hpp"
#include "kernel/hash.hpp"
#include "kernel/integers.hpp"

namespace bagjit {

ChangedRows::Link& ChangedRows::chain_of(std::int64_t key) const {
  return chains_[place_of(scramble(key), std::ssize(chains_))];
}

const void* ChangedRows::find(std::int64_t key) const {
  if (size_ == 0) return nullptr;
  for (std::uint32_t number = chain_of(key); number != 0;) {
    const std::byte* const next = entry(number);
    if (read<std::int64_t>(next, 0) == key) return next + row_at;
    number = read<std::uint32_t>(next + link_at, 0);
  }
  return nullptr;
}

void ChangedRows::put(std::int64_t key, const void* row) {
  if (const void* const earlier = find(key)) {
    std::memcpy(const_cast<void*>(earlier), row, row_bytes_);
    return;
  }
  const std::int64_t number = size_ + 1;
  cache_.give_up(number * entry_bytes());
  Link& chain = chain_of(key);
  write(entry(number), 0, key);
  write(entry(number) + link_at, 0, chain.load());
  std::memcpy(entry(number) + row_at, row, row_bytes_);
  chain = static_cast<std::uint32_t>(number);
  size_ = number;
}

void ChangedRows::give_back(std::int64_t bytes) {
  size_ += rows_in(bytes);
  cache_.give_up(size_ * entry_bytes());
  safetensors::MappedFile::discard(entry(size_), bytes);
}

}  // namespace bagjit
