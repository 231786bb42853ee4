// How often each id without a row was seen, in a fixed space. It may forget an id, and so admit it
// late, but it does not mistake one for another.
#pragma once

#include <algorithm>
#include <span>

#include "ids/zeroed.hpp"
#include "kernel/hash.hpp"
#include "kernel/integers.hpp"

namespace bagjit {

class Sightings {
 public:
  // Ids share sets of this many counters, each of which forgets its least recently seen id.
  static constexpr std::int64_t set_size = 8;

  static std::int64_t words_for(std::int64_t counters) {
    return divide_up(counters, set_size) * set_size;
  }
  Sightings(std::int64_t counters, void* borrowed) : words_(words_for(counters), borrowed) {}

  // Counts one more. True if that makes `enough`, and the id is then forgotten.
  bool reaches(std::int64_t id, std::uint64_t enough) {
    const std::uint64_t hash = scramble(id);
    const std::uint64_t tag = scramble(hash) & ~count_bits;
    const auto set = words().subspan(place_of(hash, words_.size() / set_size) * set_size, set_size);
    const auto found = std::ranges::find(set, tag, [](auto word) { return word & ~count_bits; });
    const bool known = found != set.end();
    const std::uint64_t count = (known ? *found & count_bits : 0) + 1;
    if (known && count >= enough) {
      *std::shift_left(found, set.end(), 1) = 0;
      return true;
    }
    std::shift_right(set.begin(), known ? found + 1 : set.end(), 1);
    set[0] = tag | count;
    return false;
  }

  // Each is a tag of 56 bits and a count of 8.
  [[nodiscard]] std::span<std::uint64_t> words() const {
    return {words_.data(), static_cast<std::size_t>(words_.size())};
  }

 private:
  static constexpr std::uint64_t count_bits = 0xff;

  Zeroed<std::uint64_t> words_;
};

}  // namespace bagjit
