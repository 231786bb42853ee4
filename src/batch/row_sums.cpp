#include "batch/row_sums.hpp"

#include "formulas/formulas.hpp"

namespace bagjit {
namespace {

Format real_format(const TableGroups& table) { return table.fp64 ? Format::fp64 : Format::fp32; }

std::int64_t run_sum_bytes(const TableGroups& table) {
  return layout(real_format(table)).bytes(table.width);
}

KernelKey cold_key(const Call& call, const TableGroups& table, const RowFinish& finish) {
  KernelKey key = finish.key;
  key.width = static_cast<std::int32_t>(table.width);
  key.fp64 = table.fp64;
  const Rows& gradient = table.sources[0].gradient;
  GatherKey& gather = key.gather;
  gather.reduce = Reduce::sum;
  gather.format = gradient.format;
  gather.indices = Integer::address;
  gather.offsets = Integer::uint32;

  gather.divided = table.divided;
  gather.winners = table.masked;
  gather.weighting = table.weighted ? Weighting::by_lookup : Weighting::none;
  gather.weight_format = real_format(table);
  gather.prefetch =
      call.prefetch.for_reads(gradient, gradient.stride == 0 ? 0 : table.bags * gradient.row_bytes);
  return key;
}

KernelRef lone_kernel(const Call& call, const TableGroups& table, KernelKey key) {
  key.gather.bags = BagShape::lone;
  key.gather.offsets = Integer::absent;
  // They read the gradient in order, which the processor foresees if its rows are neighbours.
  const Rows& gradient = table.sources[0].gradient;
  if (gradient.stride == gradient.row_bytes) key.gather.prefetch = {};
  return call.kernel(key);
}

void add_hot_kernels(const Call& call, const TableGroups& table, KernelKey key,
                     RowKernels& kernels) {
  KernelKey runs{.width = key.width, .gather = key.gather, .fp64 = table.fp64};
  runs.gather.offsets = Integer::absent;
  runs.streams[pool_formula::output].format = real_format(table);
  kernels.runs = call.kernel(runs);

  key.gather = {.reduce = Reduce::sum, .format = real_format(table)};
  key.count_given = true;
  key.stream_prefetch = {};
  kernels.joined = call.kernel(key);
}

}  // namespace

const RowKernels& KeptKernels::find(const Call& call, const TableGroups& table,
                                    const RowFinish& finish) {
  KernelKey key = cold_key(call, table, finish);
  for (const auto& [made_for, kernels] : made_) {
    if (made_for == key) return kernels;
  }
  RowKernels kernels;
  kernels.lone = lone_kernel(call, table, key);
  add_hot_kernels(call, table, key, kernels);
  const KernelKey asked = key;
  kernels.cold = call.kernel(key);
  return made_.emplace_back(asked, std::move(kernels)).second;
}

RowSums::RowSums(Call& call, const Groups& groups, std::span<const RowFinish> finishes)
    : call_(call),
      finishes_(finishes),
      kernels_(finishes.size(), &call.arena),
      sums_(&call.arena),
      joins_(&call.arena) {
  std::int64_t total = 0;
  std::size_t hot_rows = 0;
  for (const Part& part : groups.parts()) {
    total += work(part, part.limit - part.position, part.segments);
    hot_rows += part.hot.size();
  }
  std::int64_t tasks = call.team.tasks_for(total);
  shared_ = tasks > 1;
  // Each part is cut on its own, and only several tasks to a part come out even.
  if (shared_) tasks = std::clamp(6 * std::ssize(groups.parts()), tasks, 6 * tasks);
  sums_.reserve(tasks + 2 * groups.parts().size() + 2 * hot_rows);
  joins_.reserve(hot_rows);

  std::int64_t rows_before = 0;
  const TableGroups* table = nullptr;
  for (const Part& part : groups.parts()) {
    if (std::exchange(table, part.table) != part.table) rows_before = 0;
    if (table->width == 0) continue;
    make_kernels(part);
    plan(part, rows_before, divide_up(total, tasks));
    rows_before += part.segments;
  }
  if (!shared_) return;
  // With the long tasks first, the threads end together.
  for (Task& task : sums_)
    task.work = work(*task.part, task.limit - task.position, task.last - task.first);
  // Classes of about equal work are order enough, and quicker to find than a full sort.
  const std::int64_t grain = divide_up(total, tasks);
  auto rest = sums_.begin();
  for (const std::int64_t least : {grain * 5 / 4, grain * 7 / 8, grain / 2})
    rest = std::partition(rest, sums_.end(), [&](const Task& task) { return task.work > least; });
}

// A table's row is likely to come from memory, where a gradient's row is in the cache.
std::int64_t RowSums::work(const Part& part, std::int64_t lookups, std::int64_t rows) const {
  return lookups * Call::work_of(part.table->sources[0].gradient.row_bytes) +
         4 * rows * Call::work_of(finishes_[part.table_number].bytes_per_row);
}

void RowSums::make_kernels(const Part& part) {
  const TableGroups& table = *part.table;
  RowKernels& kernels = kernels_[part.table_number];
  const bool lacks_lone = !kernels.lone && part.lone > 0;
  const bool lacks_hot = !kernels.runs && !part.hot.empty();
  if (kernels.cold && !lacks_lone && !lacks_hot) return;

  const RowFinish& finish = finishes_[part.table_number];
  if (finish.kept != nullptr) {
    kernels = finish.kept->find(call_, table, finish);
    return;
  }
  KernelKey key = cold_key(call_, table, finish);
  if (lacks_lone) kernels.lone = lone_kernel(call_, table, key);
  if (lacks_hot) add_hot_kernels(call_, table, key, kernels);
  if (!kernels.cold) kernels.cold = call_.kernel(key);
}

void RowSums::plan(const Part& part, std::int64_t rows_before, std::int64_t grain) {
  const auto segments = [&](std::int64_t first, std::int64_t last) {
    return Task{
        &part, rows_before, first, last, part.start(first), part.start(last), last <= part.lone};
  };
  plan_cold(segments(0, part.lone), grain);
  std::int64_t next = part.lone;
  for (const std::int64_t hot : part.hot) {
    plan_cold(segments(next, hot), grain);
    plan_hot(segments(hot, hot + 1), grain);
    next = hot + 1;
  }
  plan_cold(segments(next, part.segments), grain);
}

void RowSums::plan_cold(const Task& whole, std::int64_t grain) {
  const Part& part = *whole.part;
  const std::int64_t rows = whole.last - whole.first;
  const std::int64_t pieces =
      std::min(rows, divide_up(work(part, whole.limit - whole.position, rows), grain));
  for (std::int64_t piece = 0; piece < pieces; ++piece) {
    Task& task = sums_.emplace_back(whole);
    task.first = whole.first + rows * piece / pieces;
    task.last = whole.first + rows * (piece + 1) / pieces;
    task.position = part.start(task.first);
    task.limit = part.start(task.last);
  }
}

void RowSums::plan_hot(Task whole, std::int64_t grain) {
  const std::int64_t bytes = run_sum_bytes(*whole.part->table);
  const std::int64_t runs = divide_up(whole.limit - whole.position, run_length);
  whole.run_sums = call_.arena.array<std::byte>(runs * bytes);
  joins_.push_back(whole);
  const std::int64_t step = divide_up(grain, work(*whole.part, run_length, 0));
  for (std::int64_t run = 0; run < runs; run += step) {
    Task& task = sums_.emplace_back(whole);
    task.position += run * run_length;
    task.limit = std::min(whole.limit, task.position + step * run_length);
    task.run_sums = advance(whole.run_sums, run * bytes);
  }
}

KernelArgs RowSums::arguments(const Task& task) const {
  const Part& part = *task.part;
  const TableGroups& table = *part.table;
  const RowFinish& finish = finishes_[part.table_number];
  KernelArgs args = finish.args;
  args.first = task.first;
  args.last = task.last;
  args.position = task.position;
  args.limit = task.limit;
  args.offsets = part.starts;
  args.indices = part.addresses;
  args.weights = table.weights;
  args.divisors = table.divisors;
  args.winner_rows = table.winner_rows;
  args.winner_keys = table.winner_keys;
  for (StreamArgs& stream : args.streams) stream.rows = part.rows;
  if (finish.key.streams[0].rows == Integer::absent) {
    args.streams[0].data = advance(args.streams[0].data, task.rows_before * args.streams[0].stride);
  }
  return args;
}

void RowSums::sum(const Task& task) const {
  const RowKernels& kernels = kernels_[task.part->table_number];
  KernelArgs args = arguments(task);
  if (task.lone) {
    args.first = task.position;
    args.last = task.limit;
    args.length = 1;
    for (StreamArgs& stream : args.streams)
      stream.rows = advance(stream.rows, -4 * task.part->position);
    (*kernels.lone)(args);
    return;
  }
  if (task.run_sums == nullptr) {
    (*kernels.cold)(args);
    return;
  }
  args.streams[pool_formula::output] = {task.run_sums, run_sum_bytes(*task.part->table)};
  for (args.first = 0; args.position < task.limit; ++args.first, args.position += run_length) {
    args.last = args.first + 1;
    args.length = std::min(run_length, task.limit - args.position);
    (*kernels.runs)(args);
  }
}

void RowSums::join(const Task& task) const {
  KernelArgs args = arguments(task);
  args.count = task.limit - task.position;
  args.source = task.run_sums;
  args.stride = run_sum_bytes(*task.part->table);
  args.position = 0;
  args.limit = args.length = args.rows = divide_up(args.count, run_length);
  (*kernels_[task.part->table_number].joined)(args);
}

void RowSums::run() const {
  call_.team.run(std::ssize(sums_), shared_, [&](std::int64_t i) { sum(sums_[i]); });
  call_.team.run(std::ssize(joins_), shared_, [&](std::int64_t i) { join(joins_[i]); });
}

}  // namespace bagjit
