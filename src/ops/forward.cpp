#include "bagjit/forward.hpp"

#include <atomic>

#include "batch/bags.hpp"
#include "formulas/formulas.hpp"

namespace bagjit {
namespace {

// Fills in all of a kernel but its bags and its winners.
[[gnu::always_inline]] inline void describe_pooling(const Call& call, const Lookups& given,
                                                    const Slice& slice, const Rows& table,
                                                    const TableShape& shape, const Rows& output,
                                                    KernelKey& key, KernelArgs& args) {
  GatherKey& gather = key.gather;
  constexpr std::array reductions{Reduce::sum, Reduce::sum, Reduce::max, Reduce::copy};
  key.width = static_cast<std::int32_t>(table.width);
  if (slice.pooling == Pooling::mean) key.options = pool_formula::divides_by_count;
  gather.reduce = reductions[static_cast<int>(slice.pooling)];
  gather.format = table.format;
  gather.indices = integer(given.indices.type);
  gather.skips_bad = given.skip_bad_indices;
  gather.prefetch = call.prefetch(table);
  gather.mapped = shape.row_map != nullptr;
  gather.padded = slice.padding >= 0 && slice.pooling != Pooling::none;
  args.indices = given.indices.data;
  args.source = table.data;
  args.stride = table.stride;
  args.rows = shape.rows;
  args.row_map = shape.row_map;
  args.stored_rows = shape.stored_rows;
  args.padding = slice.padding;
  if (slice.weighted) {
    gather.weighted = true;
    gather.weight_format = given.sample_weights.format;
    args.weights = given.sample_weights.data;
  }

  // A kernel numbers bags through the whole call, while every feature starts at output row 0.
  key.streams[pool_formula::output].format = output.format;
  args.streams[pool_formula::output] = {output.at(-slice.range.first, slice.column), output.stride};
  // Copying 16-bit values two at a time needs no conversion.
  if (gather.reduce == Reduce::copy && table.format == output.format &&
      layout(table.format).bits == 16 && key.width % 2 == 0) {
    gather.format = key.streams[pool_formula::output].format = Format::fp32;
    key.width /= 2;
  }
}

// A server's commonest call, one table with offsets on one thread, without the bookkeeping that
// many features need. False leaves the call to the general path, which also explains every fault.
bool pool_directly(const Call& call, const Table& table, const Lookups& given,
                   const MutableMatrix& matrix) {
  const Indices& offsets = given.bags.values;
  if (table.row_map || !given.features.empty() || given.table != 0 || given.padding_idx ||
      given.pooling > Pooling::max || given.bags.form != Bags::Form::offsets || offsets.size < 2)
    return false;
  const Rows weight = checked({"table"}, table.weight, Accepts::any);
  const Rows indices = checked({"indices"}, given.indices);
  const Rows bounds = checked({"offsets"}, offsets);
  const Rows output = checked({"output"}, matrix, Accepts::floats, max_joined_width);
  const Slice slice{
      .pooling = given.pooling,
      .weighted = given.sample_weights.data != nullptr,
      .range = {0, offsets.size - 1, read(offsets, 0), read(offsets, offsets.size - 1)}};
  const BagRange& bags = slice.range;
  if (bags.position != 0 || bags.limit < 0 || bags.limit > indices.width || weight.width == 0 ||
      output.rows != bags.last || output.width != weight.width ||
      call.team.tasks_for((bags.limit + bags.last) * call.work_of_lookup(weight)) > 1)
    return false;
  if (slice.weighted) {
    const Rows weights = checked({"sample_weights"}, given.sample_weights, Accepts::floats);
    if (given.pooling != Pooling::sum || weights.width != indices.width) return false;
    require_apart(output, weights);
  }
  require_apart(output, indices);
  require_apart(output, bounds);
  require_apart(output, weight);

  KernelKey key{.gather = {.offsets = integer(offsets.type), .closed = true}};
  KernelArgs args{.last = bags.last, .limit = bags.limit, .offsets = offsets.data};
  describe_pooling(call, given, slice, weight, {weight.rows, weight.width}, output, key, args);
  return (*call.kernel(key))(args) == kernel_done;
}

// One feature's kernel, with all its arguments but the range of bags.
struct Job {
  explicit Job(const Slice& slice) : slice(&slice) {}

  KernelRef kernel;
  KernelArgs args;
  const Slice* slice;
  std::int64_t work_per_row = 0;

  [[nodiscard]] std::int64_t work(const BagRange& range) const {
    return (range.lookups() + range.bags()) * work_per_row;
  }
  std::int64_t run(const BagRange& range, KernelArgs& mine) const {
    mine.first = range.first;
    mine.last = range.last;
    mine.position = range.position;
    mine.limit = range.limit;
    return (*kernel)(mine);
  }
};

struct Task {
  const Job* job;
  BagRange range;
  std::int64_t work;
};

class Forward {
 public:
  Forward(Call& call, std::span<const Table> tables)
      : call_(call),
        weights_(call_.list<Rows>(tables.size())),
        shapes_(call_.list<TableShape>(tables.size())) {
    for (const Table& table : tables) {
      const auto name = [&](const char* tail) {
        return one_of("table", "tables", std::ssize(shapes_), tables.size(), tail);
      };
      const Rows& weight = weights_.emplace_back(checked(name(""), table.weight, Accepts::any));
      TableShape shape{weight.rows, weight.width, nullptr, weight.rows};
      if (table.row_map) {
        const Rows map = checked(name(".row_map"), *table.row_map);
        require_at_most("rows in a row map", map.width, max_rows);
        shape.rows = map.width;
        shape.row_map = map.data;
      }
      shapes_.push_back(shape);
    }
  }

  Report run(const Lookups& given, const MutableMatrix& output, const ForwardOptions& options) {
    const CheckedLookups lookups(call_, given, shapes_);
    check_outputs(lookups, output, options);

    List<Job> jobs = call_.list<Job>(lookups.slices().size());
    std::int64_t work = 0;
    bool unread = false;  // no kernel will see some of the indices
    for (const Slice& slice : lookups.slices()) {
      unread |= shapes_[slice.table].width == 0;
      if (shapes_[slice.table].width == 0 || slice.range.bags() == 0) continue;
      prepare(jobs.emplace_back(slice), lookups);
      work += jobs.back().work(slice.range);
    }
    const std::int64_t status = run_jobs(lookups, jobs, work);
    return lookups.conclude(unread ? status | kernel_skipped : status);
  }

 private:
  void check_outputs(const CheckedLookups& lookups, const MutableMatrix& output,
                     const ForwardOptions& options) {
    output_ = checked({"output"}, output, Accepts::floats, max_joined_width);
    require_shape(output_, lookups.output_rows(), lookups.output_width());
    require_own_memory(output_, lookups);
    if (options.winners.empty()) return;
    winners_ = checked({"winners"}, options.winners);
    require_size(winners_, output_.rows * output_.width, "one for each element of the output");
    require_own_memory(winners_, lookups);
    require_apart(winners_, output_);
  }

  void require_own_memory(const Rows& written, const CheckedLookups& lookups) const {
    for (const Rows& input : lookups.arrays()) require_apart(written, input);
    for (const Rows& weight : weights_) require_apart(written, weight);
    for (const TableShape& shape : shapes_) {
      if (shape.row_map == nullptr) continue;
      require_apart(written, checked_array({"row_map"}, shape.row_map, shape.rows, 4, false));
    }
  }

  void prepare(Job& job, const CheckedLookups& lookups) const {
    const Slice& slice = *job.slice;
    const Rows& table = weights_[slice.table];
    KernelKey key;
    lookups.describe_bags(key.gather, job.args);
    describe_pooling(call_, lookups.given(), slice, table, shapes_[slice.table], output_, key,
                     job.args);
    if (slice.pooling == Pooling::max && winners_.data != nullptr) {
      key.gather.winners = true;
      job.args.winners_stride = output_.width * 4;
      job.args.winners =
          advance(winners_.data, slice.column * 4 - slice.range.first * job.args.winners_stride);
    }
    job.kernel = call_.kernel(key);
    job.work_per_row = call_.work_of_lookup(table);
  }

  std::int64_t run_jobs(const CheckedLookups& lookups, List<Job>& jobs, std::int64_t work) {
    const std::int64_t wanted = call_.team.tasks_for(work);
    if (wanted == 1) {
      std::int64_t status = kernel_done;
      for (Job& job : jobs) status |= job.run(job.slice->range, job.args);
      return status;
    }
    List<Task> tasks = call_.list<Task>(wanted + jobs.size());
    for (const Job& job : jobs) {
      lookups.split(job.slice->range, share(wanted, job.work(job.slice->range), work),
                    [&](const BagRange& range) {
                      tasks.push_back({&job, range, job.work(range)});
                    });
    }
    // With the long tasks first, the threads end together.
    std::sort(tasks.begin(), tasks.end(),
              [](const Task& a, const Task& b) { return a.work > b.work; });
    std::atomic<std::int64_t> status = kernel_done;
    call_.team.run(std::ssize(tasks), [&](std::int64_t i) {
      const Task& task = tasks[i];
      KernelArgs mine = task.job->args;
      if (const std::int64_t result = task.job->run(task.range, mine); result != kernel_done)
        status |= result;
    });
    return status;
  }

  Call& call_;
  List<Rows> weights_;
  List<TableShape> shapes_;
  Rows output_;
  Rows winners_;
};

}  // namespace

Report forward(std::span<const Table> tables, const Lookups& lookups, const MutableMatrix& output,
               const ForwardOptions& options, const Execution& execution) {
  require_at_most("tables", std::ssize(tables), max_tables);
  return with_call(execution, [&](Call& call) {
    // A skipped index would send the direct path round again, to count it.
    const bool plain = tables.size() == 1 && options.winners.empty() && !lookups.skip_bad_indices;
    if (plain && pool_directly(call, tables[0], lookups, output)) return Report{};
    return Forward(call, tables).run(lookups, output, options);
  });
}

}  // namespace bagjit
