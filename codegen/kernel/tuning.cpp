#include "kernel/tuning.hpp"

#include <array>

namespace bagjit {
namespace {

struct Row {
  std::string_view vendor;
  int family;
  int first_model;
  int last_model;
  Tuning tuning;
};

// `bagjit-bench tune` prints the row of its host. The first row that matches is taken.
// clang-format off
constexpr std::array rows{
    // Large lookups reach 96% of the memory's speed with the defaults.
    Row{"GenuineIntel", 0x6, 0x55, 0x55, {.cores = "Skylake server"}},
    // Fetching into L2 what is there already costs up to a third, so only rows that are likely to
    // be far go there. Narrow ones gain a tenth from it, and wide ones only from about 128 MiB.
    // Updates like a steady lead of 32 rows: asking for rows in groups costs 16-bit tables a tenth.
    Row{"GenuineIntel", 0x6, 0x6a, 0x6c, {.cores = "Ice Lake server", .near_level = CacheLevel::l1,
        .lead_lines = 64, .request_lines = 104, .update_lines = 256, .dealt_cached_lines = 24,
        .dealt_near_lines = 7, .middle_quarters = 512, .longest_update_distance = 32,
        .grouped_rows = 1, .grouped_slow_rows = 1, .hands_for_mean = 4, .shared_call_samples = 16}},
    // It has few misses under way at once: requests are a twentieth faster with a short lead.
    Row{"AuthenticAMD", 0x17, 0x00, 0x2f, {.cores = "Zen 1", .far_lines = 64, .near_lines = 16,
        .lead_lines = 32, .request_lines = 64}},
    // Fitted on Zen 3. A long burst of prefetches fills its queue of misses and stalls the pooling
    // behind it, which costs requests a tenth.
    Row{"AuthenticAMD", 0x19, 0x00, 0xff, {.cores = "Zen 3 and 4", .level = CacheLevel::l1,
        .near_level = CacheLevel::l1, .far_lines = 192, .near_lines = 48, .lead_lines = 64,
        .request_lines = 96, .update_lines = 48}},
    // With 48 KiB of L1, it does best fetching straight into that. Ranges of rows cost its
    // updates up to a quarter, and asking for rows in groups gains nothing. With a short lead
    // from the outer cache, long ragged bags lose up to a quarter.
    Row{"AuthenticAMD", 0x1a, 0x00, 0xff, {.cores = "Zen 5", .level = CacheLevel::l1,
        .near_level = CacheLevel::l1, .near_lines = 160, .update_lines = 160,
        .dealt_cached_lines = 24, .dealt_near_lines = 16, .dealt_far_lines = 5, .grouped_rows = 1,
        .longest_dealt_mean = 12, .hands_for_mean = 4, .paged_lookups = 1 << 16}},
};
// clang-format on

}  // namespace

Tuning tuning_for(std::string_view vendor, int family, int model) {
  for (const Row& row : rows) {
    if (row.vendor == vendor && row.family == family && row.first_model <= model &&
        model <= row.last_model)
      return row.tuning;
  }
  return {};
}

}  // namespace bagjit
