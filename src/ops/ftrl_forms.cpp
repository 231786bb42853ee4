#include "ops/ftrl_forms.hpp"

#include <pthread.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <string_view>

#include "formulas/formulas.hpp"

namespace bagjit {
namespace {

namespace formula = train_formula;

using Settings = std::array<float, 5>;

struct LastStep {
  Settings settings{};
  bool renewed = false;
  // A row that it wrote, which tells this state from another that is later put in its place.
  std::int64_t row = 0;
  std::optional<std::size_t> row_hash{};
};

constinit std::mutex mutex;
// By the address of n. It is never destroyed, since a global destructor may train.
constinit std::map<const void*, LastStep>* last_steps = nullptr;

std::unique_lock<std::mutex> lock_last_steps() {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, [] {
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
  });
  std::unique_lock lock(mutex);
  if (last_steps == nullptr) last_steps = new std::map<const void*, LastStep>;
  return lock;
}

// A table's n. It has no rows if the weights are exact, and need no newer form.
Rows sums_of(const RowFinish& finish, const Rows& weight) {
  const auto has = [&](formula::Option option) { return (finish.key.options & option) != 0; };
  const bool rounds = weight.format != Format::fp32 && !has(formula::split);
  Rows sums;
  if (weight.width == 0 || !(rounds || has(formula::caps_norm))) return sums;
  const StreamArgs& stream = finish.args.streams[formula::second_moment];
  sums.data = const_cast<void*>(stream.data);  // NOLINT(*-const-cast): the step writes it too
  sums.rows = weight.rows;
  sums.width = weight.width;
  return sums;
}

Settings settings_of(const RowFinish& finish) {
  const auto& scalars = finish.args.scalars;
  return {scalars[formula::inverse_lr], scalars[formula::eps], scalars[formula::l1],
          scalars[formula::l2], scalars[formula::initial_sum]};
}

// Of z too, since a small gradient leaves n as it was.
std::size_t hash_of_row(const RowFinish& finish, std::int64_t row) {
  const auto hash = [&](int stream) {
    const StreamArgs& state = finish.args.streams[stream];
    const auto* const bytes = static_cast<const char*>(state.data) + row * state.stride;
    return std::hash<std::string_view>{}({bytes, static_cast<std::size_t>(state.stride)});
  };
  return 3 * hash(formula::first_moment) + hash(formula::second_moment);
}

// Of a table's first part, it is the same however the threads cut the rows.
std::int64_t lowest_row(const Part& part) {
  std::int64_t lowest = part.row(0);
  for (std::int64_t s = 1; s < part.segments; ++s) lowest = std::min(lowest, part.row(s));
  return lowest;
}

// With a negative n, an element goes on from the table's weight. Unused pages stay unused.
void renew(const Rows& sums) {
  for (std::int64_t i = 0; i < sums.rows * sums.width; ++i) {
    if (const auto sum = read<float>(sums.data, i); sum > 0) write(sums.data, i, -sum);
  }
}

}  // namespace

void follow_ftrl_settings(Call& call, std::span<const RowFinish> finishes,
                          std::span<const Rows> weights) {
  List<Rows> changed = call.list<Rows>(0);
  for (std::size_t t = 0; t < finishes.size(); ++t) {
    const Rows sums = sums_of(finishes[t], weights[t]);
    if (sums.rows == 0) continue;
    const auto lock = lock_last_steps();
    if (std::ssize(*last_steps) > 2 * max_tables) last_steps->clear();  // a schedule shows again
    LastStep& last = (*last_steps)[sums.data];
    if (last.row >= sums.rows || last.row_hash != hash_of_row(finishes[t], last.row))
      last = {settings_of(finishes[t])};
    if (!last.renewed && last.settings != settings_of(finishes[t])) changed.push_back(sums);
  }
  for (const Rows& sums : changed) renew(sums);
}

void note_ftrl_states(std::span<const RowFinish> finishes, std::span<const Rows> weights,
                      const Groups& groups) {
  auto part = groups.parts().begin();
  for (std::int64_t t = 0; t < std::ssize(finishes); ++t) {
    const Rows sums = sums_of(finishes[t], weights[t]);
    if (sums.rows == 0) continue;
    while (part != groups.parts().end() && part->table_number < t) ++part;
    const auto lock = lock_last_steps();
    const auto found = last_steps->find(sums.data);
    if (found == last_steps->end()) continue;
    LastStep& last = found->second;
    last.renewed |= last.settings != settings_of(finishes[t]);
    if (part == groups.parts().end() || part->table_number != t) continue;
    last.row = lowest_row(*part);
    last.row_hash = hash_of_row(finishes[t], last.row);
  }
}

}  // namespace bagjit
