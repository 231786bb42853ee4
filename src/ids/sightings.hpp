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
  // The tags of version 1 do not tell their set, so they cannot move to another number of sets.
  Sightings(std::int64_t counters, bool has_first_tags, void* borrowed)
      : words_(words_for(counters), borrowed), has_first_tags_(has_first_tags) {}

  // Counts one more. True if that makes `enough`, and the id is then forgotten.
  bool reaches(std::int64_t id, std::uint64_t enough) {
    const auto [set, found, tag] = search(id);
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

  void forget(std::int64_t id) {
    const auto [set, found, tag] = search(id);
    if (found != set.end()) *std::shift_left(found, set.end(), 1) = 0;
  }

  // For a new one. Where sets merge, the most recently seen of each stay.
  void take_over(const Sightings& other) {
    if (words_.size() == 0 || has_first_tags_ != other.has_first_tags_) return;
    if (words_.size() == other.words_.size())
      return static_cast<void>(std::ranges::copy(other.words(), words_.data()));
    for (std::int64_t age = 0; age < set_size; ++age) {
      for (std::int64_t at = age; at < other.words_.size(); at += set_size) {
        const std::uint64_t word = other.words_[at];
        if (word == 0) continue;
        const Set set = set_of(word & ~count_bits);
        if (const auto free = std::ranges::find(set, 0); free != set.end()) *free = word;
      }
    }
  }

  // Each is a tag of 56 bits and a count of 8.
  [[nodiscard]] std::span<std::uint64_t> words() const {
    return {words_.data(), static_cast<std::size_t>(words_.size())};
  }

 private:
  static constexpr std::uint64_t count_bits = 0xff;

  using Set = std::span<std::uint64_t>;
  struct Place {
    Set set;
    Set::iterator found;
    std::uint64_t tag;
  };

  [[nodiscard]] Set set_of(std::uint64_t hash) const {
    return words().subspan(place_of(hash, words_.size() / set_size) * set_size, set_size);
  }
  [[nodiscard]] Place search(std::int64_t id) const {
    const std::uint64_t hash = scramble(id);
    const std::uint64_t tag = (has_first_tags_ ? scramble(hash) : hash) & ~count_bits;
    const Set set = set_of(has_first_tags_ ? hash : tag);
    return {set, std::ranges::find(set, tag, [](auto word) { return word & ~count_bits; }), tag};
  }

  Zeroed<std::uint64_t> words_;
  bool has_first_tags_;
};

}  // namespace bagjit
