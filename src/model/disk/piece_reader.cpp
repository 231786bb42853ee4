#include "model/disk/piece_reader.hpp"

#include <fcntl.h>

#include <algorithm>
#include <vector>

#include "kernel/integers.hpp"
#include "model/pieces.hpp"

namespace bagjit {
namespace {

// Neighbouring pieces share a read, up to this size.
constexpr std::int64_t longest_joined_read = 64 << 10;
// Enough to fill a disk's queue, and little enough to stay in a small container's page cache.
constexpr std::int64_t most_bytes_asked = 4 << 20;
constexpr std::int64_t page_bytes = 4096;
constexpr std::int64_t streamed_at_once = 512 << 10;

// Whole pieces in a row, which one call reads.
struct Stretch {
  // Takes its rows from the front of `rest`.
  explicit Stretch(std::span<const WantedRow>& rest) : table(*rest[0].table) {
    const std::int64_t step = table.rows_in_hash;
    first = rest[0].row / step * step;
    last = first + step;
    std::size_t count = 1;
    for (; count < rest.size() && rest[count].table == &table; ++count) {
      if (rest[count].row < last) continue;
      if (rest[count].row >= last + step || bytes() >= longest_joined_read) break;
      last += step;
    }
    last = std::min(last, table.rows);
    wanted = rest.first(count);
    rest = rest.subspan(count);
  }

  [[nodiscard]] std::int64_t offset() const { return table.offset + first * table.row_bytes; }
  [[nodiscard]] std::int64_t bytes() const { return (last - first) * table.row_bytes; }
  [[nodiscard]] std::int64_t cached_bytes() const { return bytes() + page_bytes; }

  // It is only advice: if it is refused, the rows are read one by one.
  void ask(int file) const { posix_fadvise(file, offset(), bytes(), POSIX_FADV_WILLNEED); }

  void check(const std::byte* data) const {
    for (std::int64_t row = first; row < last; row += table.rows_in_hash) {
      const std::int64_t count = std::min(table.rows_in_hash, last - row);
      if (hash_piece(row, count, data + (row - first) * table.row_bytes, table.row_bytes) ==
          table.hashes[row / table.rows_in_hash])
        continue;
      throw files::FormatError("table " + safetensors::quoted(table.name) + ": rows " +
                               std::to_string(row) + " to " + std::to_string(row + count - 1) +
                               " do not match their hash: the file is damaged or was overwritten");
    }
  }

  const FileTable& table;
  std::int64_t first = 0;
  std::int64_t last = 0;
  std::span<const WantedRow> wanted;
};

void sort_by_row(std::span<WantedRow> wanted) {
  std::ranges::sort(wanted, [](const WantedRow& a, const WantedRow& b) {
    return a.table == b.table ? a.row < b.row : a.table < b.table;
  });
}

[[noreturn]] void refuse_bytes(const FileTable& table, const char* what) {
  throw files::FormatError("table " + safetensors::quoted(table.name) + ": " + what +
                           " do not match their hash: the file is damaged");
}

}  // namespace

PieceReader::PieceReader(std::shared_ptr<const safetensors::OpenFile> file)
    : file_(std::move(file)) {
  posix_fadvise(file_->descriptor(), 0, 0, POSIX_FADV_RANDOM);  // or a miss would read far ahead
}

std::int64_t PieceReader::read(std::span<WantedRow> wanted, Arena& arena, const Take& take) const {
  sort_by_row(wanted);
  std::span<std::byte> buffer;
  std::int64_t asked = 0;
  std::int64_t total = 0;
  for (std::span<const WantedRow> unasked = wanted, unread = wanted; !unread.empty();) {
    while (!unasked.empty() && asked < most_bytes_asked) {
      const Stretch ahead(unasked);
      if (ahead.wanted.size() != wanted.size()) ahead.ask(file_->descriptor());
      asked += ahead.cached_bytes();
    }
    const Stretch next(unread);
    if (next.bytes() > std::ssize(buffer)) {
      const std::size_t size = std::max<std::size_t>(next.bytes(), 2 * buffer.size());
      buffer = {arena.array<std::byte>(static_cast<std::int64_t>(size)), size};
    }
    file_->read_into(buffer.data(), next.offset(), next.bytes());
    next.check(buffer.data());
    for (const WantedRow& each : next.wanted)
      take(each, buffer.data() + (each.row - next.first) * next.table.row_bytes);
    asked -= next.cached_bytes();
    total += next.bytes();
  }
  return total;
}

void PieceReader::ask_for(std::span<WantedRow> wanted) const {
  sort_by_row(wanted);
  for (std::span<const WantedRow> rest = wanted; !rest.empty();)
    Stretch(rest).ask(file_->descriptor());
}

void PieceReader::stream(std::int64_t offset, TableSize array, const See& see) const {
  const std::int64_t at_once = std::min(array.rows, divide_up(streamed_at_once, array.row_bytes));
  std::vector<std::byte> buffer(at_once * array.row_bytes);
  std::int64_t asked = 0;
  for (std::int64_t first = 0; first < array.rows; first += at_once) {
    const std::int64_t done = first * array.row_bytes;
    // In steps that no disk's limit on reading ahead cuts short.
    for (; asked < std::min(done + most_bytes_asked, array.bytes());
         asked += 2 * longest_joined_read) {
      posix_fadvise(file_->descriptor(), offset + asked,
                    std::min(2 * longest_joined_read, array.bytes() - asked), POSIX_FADV_WILLNEED);
    }
    const std::int64_t count = std::min(at_once, array.rows - first);
    file_->read_into(buffer.data(), offset + done, count * array.row_bytes);
    see(first, count, buffer.data());
  }
}

std::vector<std::byte> PieceReader::default_row(const FileTable& table,
                                                const files::StoredTable& stored) const {
  std::vector<std::byte> row(stored.default_row ? table.row_bytes : 0);
  file_->read_into(row.data(), table.offset + table.bytes(), row.size());
  return row;
}

void PieceReader::load_hashes(FileTable& table, const files::StoredTable& stored,
                              std::span<const std::int64_t> ids, std::uint64_t default_hash) const {
  const std::int64_t offset = table.pieces_offset;
  const std::int64_t pieces = hashes_of(table, 1);
  Seal seal;
  for (std::int64_t row = 0; row < std::ssize(ids); ++row) seal.add_id(row, ids[row]);
  std::ranges::fill(table.hashes, 0);
  stream(offset, {pieces, 4}, [&](std::int64_t first, std::int64_t count, const void* words) {
    for (std::int64_t i = 0; i < count; ++i) {
      const auto hash = bagjit::read<std::uint32_t>(words, i);
      seal.add_piece(first + i, hash);
      table.hashes[(first + i) / table.pieces_joined] += hash;
    }
  });
  std::uint64_t sealed = 0;
  file_->read_into(&sealed, offset + 4 * pieces, sizeof(sealed));
  if (sealed != seal.with(stored.hash, default_hash))
    refuse_bytes(table, "its pieces, its ids or its default row");
}

void PieceReader::compute_hashes(FileTable& table, const files::StoredTable& stored,
                                 std::span<const std::int64_t> ids, std::uint64_t default_hash,
                                 const See& see) const {
  PieceHasher hasher(stored);
  std::int64_t piece = 0;
  std::ranges::fill(table.hashes, 0);
  stream(table.offset, table, [&](std::int64_t first, std::int64_t count, const void* data) {
    for (const std::uint32_t hash :
         hasher.add(count, data, advance<const void>(ids.data(), 8 * first)))
      table.hashes[piece++ / table.pieces_joined] += hash;
    see(first, count, data);
  });
  if (hasher.sum(default_hash) != stored.hash) refuse_bytes(table, "its bytes");
}

}  // namespace bagjit
