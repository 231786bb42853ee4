// The numbers that weigh a processor's memory, branches and threads against each other. None
// changes a result's bits. tuning.cpp has a row for each family of cores, and the values here serve
// the rest.
#pragma once

#include <string_view>

#include "bagjit/execution.hpp"

namespace bagjit {

struct Tuning {
  const char* cores = "unknown";

  // `bagjit-bench tune` fits the first part.

  // Where rows are fetched to: from memory, and from the outer cache or within a request.
  CacheLevel level = CacheLevel::l2;
  CacheLevel near_level = CacheLevel::l2;
  // How many cache lines are kept on their way, whatever the size of a row: from memory, from the
  // outer cache, and for the short features of a request.
  int far_lines = 256;
  int near_lines = 64;
  int lead_lines = 128;
  // In place of `far_lines` among several features, each of which starts with such a burst.
  int request_lines = 256;
  // Rows that are written back take long to finish, so they have a count of their own.
  int update_lines = 96;
  // Dealing ragged bags by length saves a wrong guess for each, but scatters their reads and
  // writes. It pays up to so many cache lines in the average bag, by where the table lies.
  int dealt_cached_lines = 12;
  int dealt_near_lines = 5;
  int dealt_far_lines = 2;

  // Where a table lies, by its size in quarters of L2. Narrow rows overlap their own misses, and a
  // prefetch would double their instructions, so they stay without one for longer.
  int near_quarters = 2;
  int narrow_near_quarters = 6;
  int far_quarters = 16;
  // Far rows that are not narrow still go to `near_level` up to here, with so many lines at most.
  int middle_quarters = 0;
  int middle_lines = 128;
  int dealt_far_quarters = 256;
  int update_quarters = 2;
  int streamed_quarters = 1;
  int narrow_row_lines = 2;
  int wide_row_lines = 12;   // from here the processor's own prefetch helps within a row,
  int wide_row_divisor = 2;  // so fewer lines are asked for

  // Limits on prefetching.
  int longest_distance = 192;
  int longest_update_distance = 192;
  int converted_lines = 48;        // ahead within L2, where converting a row outlasts fetching it
  int converted_distance = 16;     // the same in lookups
  int converted_width = 128;       // the least to which that applies, on AVX-512
  int tiled_distance_factor = 16;  // the most by which a row of many tiles lengthens the distance
  int ids_up_front = 8;            // a feature with no more raw ids cannot overlap its own misses
  int gathered_bytes = 4096;       // of one row
  int scattered_bytes = 1024;      // the same for a row of a stream
  int streamed_bytes = 8192;       // ahead, in an array that is read from end to end
  // A prefetch that misses the TLB holds up the core until its page is found, and a wide row has
  // too many instructions for the next one's to begin meanwhile. So several pages are asked for at
  // once.
  int grouped_rows = 4;  // a power of two
  int ungrouped_width = 32;
  // A wide 16-bit row with no state beside it has more instructions for each line that it misses.
  int grouped_slow_rows = 8;
  int slow_row_width = 64;

  // Shapes of bags.
  int least_dealt_bags = 32;     // fewer have nearly as many lengths as bags
  int longest_dealt_mean = 24;   // past it, few bags would have a hand of their own
  int dealt_output_bytes = 256;  // a wider row outweighs a wrong guess
  int hands_for_mean = 3;        // lengths up to this many times the mean get a hand of their own
  int shared_call_samples = 3;   // up to here, one general call beats one for each feature

  // Bags that a caller repeats.
  int searched_lookups = 256;  // a feature with fewer is pooled too quickly to repay a look
  int probed_lookups = 1024;   // another look for each so many, in case the first bag is alone
  int repeated_lookups = 32;   // saving so many repays a kernel call, and its start of prefetching

  // Up to so many vectors, one bag's chain of additions leaves the core idle, so two are summed.
  int twin_vectors = 4;
  int quantized_twin_vectors = 2;

  // Threads. A unit of work is about one cache line read.
  int work_for_worker = 8192;       // repays waking it
  int work_for_extra_task = 49152;  // more tasks even out a slow one, but start cold
  int tasks_for_worker = 8;
  int near_line_work = 3;
  int far_line_work = 6;
  int page_walk_work = 20;
  int page_walk_quarters = 1024;
  int id_work = 6;
  int bundled_lookups = 1024;  // short features share one count of their rows up to here
  int grouping_work = 8;       // for each lookup

  // Even one thread deals so many lookups of a table into ranges of rows, to stay in the cache.
  int sorted_lookups = 1 << 16;
  // A range's rows share their page walks. That repays the dealing sooner where they have state,
  // and so many of them that even one number for each outgrows the TLB.
  int paged_lookups = 1 << 15;
  int paged_rows = 1 << 21;
  // Each range reads the gradient again, so one of wider rows takes more lookups in proportion.
  int range_lookups = 4096;
  int range_width = 16;
};

// By what the `cpuid` instruction says.
Tuning tuning_for(std::string_view vendor, int family, int model);

}  // namespace bagjit
