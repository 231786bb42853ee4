#include "model/hashes.hpp"

#include <bit>

#include "kernel/hash.hpp"
#include "kernel/integers.hpp"

namespace bagjit {

std::uint64_t hash_bytes(std::uint64_t seed, const void* data, std::int64_t bytes) {
  std::uint64_t hash = scramble(seed);
  const auto take = [&](std::array<std::uint64_t, 2> words) {
    const auto product = __uint128_t{words[0] ^ 0x9e3779b97f4a7c15} * (words[1] ^ hash);
    hash = (hash + words[1] + static_cast<std::uint64_t>(product)) ^
           static_cast<std::uint64_t>(product >> 64);
  };
  for (std::int64_t pair = 0; pair < bytes / 16; ++pair)
    take(read<std::array<std::uint64_t, 2>>(data, pair));
  if (const std::int64_t rest = bytes % 16; rest != 0) {
    std::array<std::uint64_t, 2> last{};
    std::memcpy(last.data(), advance(data, bytes - rest), rest);
    take(last);
  }
  return scramble(hash + bytes);
}

std::uint64_t hash_row(std::int64_t row, std::optional<std::int64_t> id, const void* data,
                       std::int64_t bytes) {
  return hash_bytes(id ? scramble(row) ^ *id : row, data, bytes);
}

std::uint64_t version_of(const files::Description& description) {
  std::uint64_t hash = description.tables.size();
  const auto take = [&](const std::string& name, auto... numbers) {
    hash = hash_bytes(hash, name.data(), std::ssize(name));
    ((hash = scramble(hash ^ static_cast<std::uint64_t>(numbers))), ...);
  };
  for (const files::StoredTable& table : description.tables) {
    take(table.name, table.format, table.rows, table.width, table.keying, table.map_size,
         table.map_hash, std::bit_cast<std::uint32_t>(table.scale), table.used_rows, table.hash);
    if (table.only_used) take("only_used", table.default_row);
  }
  for (const auto& [name, feature, include_last_offset, sequence, weights] : description.features) {
    take(name, feature.table, feature.pooling, feature.weighted, feature.padding_idx.has_value(),
         feature.padding_idx.value_or(0));
    if (include_last_offset) take("include_last_offset");
    if (sequence) take("sequence");
    if (weights) take("position_weights", weights->bytes, weights->hash);
  }
  for (const auto& [name, blob] : description.attachments) take(name, blob.bytes, blob.hash);
  return hash;
}

std::uint64_t hash_of_delta(const files::Description& delta, std::span<const std::uint64_t> sums) {
  return hash_bytes(scramble(delta.base.value_or(0)) ^ delta.version, sums.data(),
                    std::ssize(sums) * 8);
}

}  // namespace bagjit
