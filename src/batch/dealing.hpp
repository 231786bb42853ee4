// Short bags of varying length each cost a wrongly guessed branch. Dealt into hands of one length,
// they cost about one for each hand.
#pragma once

#include <array>

#include "batch/input.hpp"
#include "kernel/args.hpp"
#include "kernel/key.hpp"

namespace bagjit {

inline constexpr std::int64_t most_dealt_bags = 64;
inline constexpr int most_hands = 16;

// Some bags in a row, numbered from 0, as BatchArgs describes them.
struct DealtBags {
  std::array<std::uint32_t, most_dealt_bags + 1> offsets{};
  std::array<std::uint64_t, most_hands + 1> hands{};
};

// Whether the lengths of the first of these bags vary too much to be guessed.
bool lengths_vary(const Bags& bags, const BagRange& range);

// Takes `count` bags from the front of `range`. Those of `longest` lookups or more share a hand.
// False if their offsets are wrong.
bool deal(const Bags& bags, const BagRange& range, std::int64_t count, std::int64_t longest,
          int unrolled, DealtBags& dealt);

}  // namespace bagjit
