// The embedding tables of MLPerf's DLRM-v2, one feature each.
#pragma once

#include <array>
#include <cstdint>

#include "bagjit/train.hpp"

namespace bagjit::cli::dlrm_v2 {

inline constexpr std::array<std::int64_t, 26> rows{
    40'000'000, 39'060,     17'295,     7'424,      20'265,  3,      7'122, 1'543, 63,
    40'000'000, 3'067'956,  405'282,    10,         2'209,   11'938, 155,   4,     976,
    14,         40'000'000, 40'000'000, 40'000'000, 590'152, 12'973, 108,   36};
inline constexpr std::array<std::int64_t, 26> bag_lengths{
    3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1};
inline constexpr Rule rule = Rule::adagrad;
inline constexpr double lr = 0.005;

}  // namespace bagjit::cli::dlrm_v2
