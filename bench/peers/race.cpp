#include "race.hpp"

#include <dlfcn.h>

#include <stdexcept>
#include <string_view>
#include <utility>

namespace bench::peers {

const Version* load_release(Report& report) {
  if (std::string_view(PEERS_RELEASE).empty()) {
    report.skip("release 0.2.0: not built. scripts/benchmark needs its commit in the git history");
    return nullptr;
  }
  void* const module = dlopen(PEERS_RELEASE, RTLD_NOW | RTLD_LOCAL);
  void* const version = module == nullptr ? nullptr : dlsym(module, "bagjit_peers_version");
  if (version == nullptr) throw std::runtime_error(dlerror());
  return static_cast<const Version*>(version);
}

Rival per_lookup(std::string peer, std::string setting, const Batches& batches, Action work) {
  return {std::move(peer), std::move(setting), [&batches, work = std::move(work)] {
            const double seconds = seconds_of(work);
            return seconds / static_cast<double>(batches.total_lookups());
          }};
}

RaceResult race(const std::string& suite, const Cell& cell, const Field& field, Batches& batches,
                const Budget& budget) {
  std::vector rivals{field.ours};
  rivals.insert(rivals.end(), field.peers.begin(), field.peers.end());
  if (field.release) rivals.push_back(*field.release);
  const auto samples = interleave(
      rivals, [&] { batches.refresh(); }, budget);
  const auto timing = [&](std::size_t i) {
    return Timing{rivals[i].peer, rivals[i].setting, 1e9 * median(samples[i]),
                  ratio(samples[i], samples[0])};
  };
  RaceResult result{suite, cell, timing(0).ns};
  for (std::size_t i = 1; i <= field.peers.size(); ++i) result.peers.push_back(timing(i));
  std::ranges::sort(result.peers, {}, &Timing::ratio);
  if (field.release) result.over_release = timing(rivals.size() - 1).ratio;
  return result;
}

void Standing::add(const Cell& cell, std::optional<double> ratio) {
  if (!ratio) return;
  mean_.add(*ratio);
  if (*ratio >= worst_) return;
  worst_ = *ratio;
  worst_cell_ = cell;
}

void Standing::report(Report& report, const std::string& suite, const std::string& name,
                      std::optional<double> at_least) const {
  if (mean_.count == 0) return;
  report.add({suite, name, mean_.value(), "x", at_least});
  report.add({suite, "  its worst cell, " + label(worst_cell_), worst_, "x"});
}

}  // namespace bench::peers
