#include "tuning_row.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <sstream>
#include <vector>

#include "bagjit/bagjit.hpp"
#include "runtime/retune.hpp"
#include "split_mix.hpp"
#include "timing.hpp"

namespace bagjit::cli {
namespace {

constexpr std::int64_t largest_table = 256 << 20;
constexpr double least_fitted_gain = 1.03;  // below this, a difference is taken for noise

// Features on one fp32 table, whose k-th row is looked up with a chance of about 1/k.
struct Traffic {
  std::int64_t table_bytes;
  std::int64_t width;
  std::int64_t batch;
  std::vector<double> mean_lengths;  // one for each feature
  bool ragged = false;
  bool trains = false;
};

class TrafficTrial {
 public:
  TrafficTrial(const Traffic& traffic, const TableMemory& memory)
      : traffic_(traffic),
        table_(static_cast<float*>(memory.data()), traffic.table_bytes / traffic.width / 4,
               traffic.width),
        features_(traffic.mean_lengths.size()),
        values_(traffic.batch * std::ssize(features_) * traffic.width),
        output_(values_.data(), traffic.batch, std::ssize(features_) * traffic.width) {}

  // Of tunings that are timed in turn: the first, unless another is clearly faster.
  Tuning fastest(const std::vector<Tuning>& candidates, int rounds) {
    std::vector<bench::Rival> rivals;
    rivals.reserve(candidates.size());
    for (const Tuning& tuning : candidates) {
      retune_host(tuning);
      rivals.push_back({"", "", [this, tuning, work = prepare()] {
                          retune_host(tuning);
                          return bench::seconds_of(work) / static_cast<double>(indices_.size());
                        }});
    }
    const std::vector<bench::Samples> seconds =
        bench::interleave(rivals, [this] { draw(); }, {.min_rounds = rounds, .max_rounds = rounds});
    const auto gain = [&](const bench::Samples& own) { return bench::ratio(seconds[0], own); };
    const auto best = std::ranges::max_element(seconds, {}, gain);
    return candidates[gain(*best) > least_fitted_gain ? best - seconds.begin() : 0];
  }

 private:
  bench::Action prepare() {
    if (traffic_.trains) {
      return [this] {
        train_step({.weight = table_, .steps = &steps_},
                   {{indices_, Bags::offsets(offsets_)}, output_}, {.rule = Rule::sgd},
                   {.threads = 1, .workspace = &workspace_});
      };
    }
    const Table table = Matrix(table_);
    return [this, operation = PreparedForward({&table, 1}, features_, {}, {.threads = 1})] {
      operation.run({indices_, Bags::offsets(offsets_)}, output_);
    };
  }

  void draw() {
    const auto uniform = [&] { return static_cast<double>((random_.next() >> 11) + 1) * 0x1p-53; };
    indices_.clear();
    offsets_.assign(1, 0);
    for (const double mean : traffic_.mean_lengths) {
      for (std::int64_t bag = 0; bag < traffic_.batch; ++bag) {
        const double length =
            traffic_.ragged ? std::log(uniform()) / std::log(mean / (1 + mean)) : mean;
        for (auto left = static_cast<int>(length); left > 0; --left) {
          const auto rank = static_cast<std::int64_t>(std::pow(table_.rows, uniform()));
          indices_.push_back(rank * 2'654'435'761 % table_.rows);  // a prime scatters them
        }
        offsets_.push_back(std::ssize(indices_));
      }
    }
  }

  Traffic traffic_;
  MutableMatrix table_;
  std::vector<Feature> features_;
  std::vector<float> values_;
  MutableMatrix output_;  // or the gradient
  std::vector<std::int64_t> indices_;
  std::vector<std::int64_t> offsets_;
  bench::Random random_{0};
  Workspace workspace_;
  std::int64_t steps_ = 0;
};

}  // namespace

std::string fit_tuning_row(int rounds) {
  const TableMemory memory(largest_table);
  std::memset(memory.data(), 0, memory.bytes());  // or every page would be the same one
  const Tuning shipped = host_tuning();
  Tuning fitted = shipped;
  const auto fit = [&](auto Tuning::*field, const auto& values, const Traffic& traffic) {
    std::vector<Tuning> candidates{fitted};
    for (const auto value : values) candidates.emplace_back(fitted).*field = value;
    fitted = TrafficTrial(traffic, memory).fastest(candidates, rounds);
    return fitted.*field;
  };

  const std::int64_t l2 = std::min(host_l2_bytes(), largest_table / 64);
  const CoreId core = core_id();
  const Traffic far{largest_table, 32, 512, {8}};
  const Traffic near{2 * l2, 64, 256, {1, 4, 12}};
  constexpr std::array levels{CacheLevel::l1, CacheLevel::l2};
  std::ostringstream row;
  row << "Row{\"" << core.vendor.data() << std::hex << "\", 0x" << core.family << ", 0x"
      << core.model << ", 0x" << core.model << std::dec << ", {.cores = \"" << cpu_name()
      << "\", .level = CacheLevel::l" << static_cast<int>(fit(&Tuning::level, levels, far));
  row << ", .near_level = CacheLevel::l"
      << static_cast<int>(fit(&Tuning::near_level, levels, near));
  constexpr std::array ahead{16, 32, 48, 64, 96, 128, 192, 256};
  row << ", .far_lines = " << fit(&Tuning::far_lines, ahead, far);
  row << ", .near_lines = " << fit(&Tuning::near_lines, ahead, near);
  row << ", .lead_lines = "
      << fit(&Tuning::lead_lines, ahead, {largest_table, 64, 8, std::vector(50, 1.0)});
  row << ", .request_lines = "
      << fit(&Tuning::request_lines, ahead, {largest_table, 64, 64, {1, 1, 2, 1, 6, 1, 12, 1}});
  row << ", .update_lines = "
      << fit(&Tuning::update_lines, ahead, {largest_table, 32, 1024, {4}, false, true});
  const auto fit_dealing = [&](int Tuning::*field, std::int64_t table_bytes) {
    return fit(field, std::array{0, 2, 3, 5, 12}, {table_bytes, 16, 256, {1, 2.5, 4, 7}, true});
  };
  row << ", .dealt_cached_lines = " << fit_dealing(&Tuning::dealt_cached_lines, l2 / 2);
  row << ", .dealt_near_lines = " << fit_dealing(&Tuning::dealt_near_lines, 12 * l2);
  row << ", .dealt_far_lines = " << fit_dealing(&Tuning::dealt_far_lines, largest_table) << "}},";
  retune_host(shipped);
  return row.str();
}

}  // namespace bagjit::cli
