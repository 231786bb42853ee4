// Forward cells: bagjit beside FBGEMM, the guests and the limit.
#include <algorithm>
#include <cstring>
#include <map>
#include <stdexcept>

#include "bagjit/prepared.hpp"
#include "fbgemm.hpp"
#include "limit.hpp"
#include "suites.hpp"
#include "threads.hpp"

namespace bench::peers {
namespace {

// The cell as it really runs, with a trace's own sizes.
Cell resolved(Cell cell, const Batches& batches) {
  if (cell.pattern != Pattern::trace) return cell;
  cell.table_bytes = batches.rows * bagjit::row_bytes(cell.format, cell.width);
  cell.bags = batches.bags;
  cell.length = batches.lookups / batches.bags;
  cell.ragged = true;
  return cell;
}

std::string with_threads(std::string setting, int threads, const Cell& cell) {
  return threads == cell.threads ? setting : setting + " t" + std::to_string(threads);
}

// One cell's memory, and the rivals that run on it. All write the same output buffer.
class Contest {
 public:
  Contest(Session& session, const Cell& planned)
      : batches(planned, session.trace),
        cell(resolved(planned, batches)),
        table(session.table.view(cell.format, batches.rows, cell.width)),
        output(cell.output, batches.bags, cell.width) {}

  // Prepared beforehand, as FBGEMM's kernels are.
  Rival ours(int threads, std::optional<bagjit::Prefetch> prefetch = {}) {
    std::vector<bagjit::Request> requests;
    for (std::int64_t call = 0; call < batches.calls; ++call) {
      const auto lookups = batches.describe(call);
      requests.push_back({lookups.indices, lookups.bags, lookups.sample_weights});
    }
    const bagjit::Table source(table);
    const bagjit::Feature feature{.pooling = cell.pooling};
    bagjit::Signature signature{.output = cell.output, .index_type = bagjit::IndexType::int32};
    if (cell.weighted) signature.sample_weights = bagjit::Format::fp32;
    const bagjit::PreparedForward operation({&source, 1}, {&feature, 1}, signature,
                                            {.threads = threads, .prefetch = prefetch});
    return timed("bagjit", prefetch ? name(*prefetch) : "", [this, requests, operation] {
      for (const auto& request : requests) operation.run(request, output.view);
    });
  }

  // FBGEMM's kernels are serial, so each thread gets bags with an equal share of the lookups.
  Rival fbgemm_with(int prefetch, int threads) {
    const auto bag_bytes = bagjit::row_bytes(cell.output, cell.width);
    const auto share = [this, threads, bag_bytes, kernel = fbgemm::forward(cell, prefetch)](
                           std::int64_t call, int thread) {
      const auto offsets = batches.offsets(call);
      const auto boundary = [&](int part) -> std::int64_t {
        if (part == 0 || part == threads) return part == 0 ? 0 : batches.bags;
        return std::ranges::lower_bound(offsets, batches.lookups * part / threads) -
               offsets.begin();
      };
      const auto first = boundary(thread);
      const auto last = boundary(thread + 1);
      const float* const weights = batches.weights();
      kernel(last - first, offsets[last] - offsets[first], table.rows, table.data,
             batches.indices(call).data() + offsets[first], &offsets[first],
             weights == nullptr ? nullptr : weights + offsets[first],
             static_cast<std::byte*>(output.view.data) + first * bag_bytes);
    };
    return timed("fbgemm", with_threads("prefetch " + std::to_string(prefetch), threads, cell),
                 each_call(threads, share));
  }

  // The fastest of these distances, on the faster number of threads.
  Rival fbgemm_among(std::span<const int> distances) {
    std::vector<Rival> settings;
    for (int threads = 1; threads <= cell.threads; ++threads) {
      for (const int prefetch : distances) settings.push_back(fbgemm_with(prefetch, threads));
    }
    return best_of(std::move(settings));
  }

  Rival limit(int threads) {
    std::vector<Rival> settings;
    for (const auto prefetch : prefetch_settings()) {
      const auto share = [this, threads, prefetch](std::int64_t call, int thread) {
        read_rows(table, piece(batches.indices(call), thread, threads), prefetch);
      };
      settings.push_back(
          timed("limit", with_threads(name(prefetch), threads, cell), each_call(threads, share)));
    }
    return best_of(std::move(settings));
  }

  Rival best_of(std::vector<Rival> settings) { return fastest(std::move(settings), refresh); }

  // Runs bagjit and the rival on the same batches. `result` finds what the rival wrote.
  void check(const Rival& rival, const std::function<const void*()>& result) {
    const auto bytes = static_cast<std::size_t>(output.memory.bytes());
    ours(cell.threads).sample();
    expected_.resize(bytes);
    std::memcpy(expected_.data(), output.view.data, bytes);
    std::memset(output.view.data, 0xff, bytes);
    rival.sample();
    require_agreement({expected_.data(), cell.output, batches.bags, cell.width},
                      {result(), cell.output, batches.bags, cell.width},
                      label(cell) + ": " + rival.peer + " " + rival.setting);
  }

  Batches batches;
  const Cell cell;
  const bagjit::Matrix table;
  OwnedMatrix output;
  const Action refresh = [this] { batches.refresh(); };

 private:
  template <class Share>
  Action each_call(int threads, Share share) {
    return [this, threads, share] {
      for (std::int64_t call = 0; call < batches.calls; ++call) {
        on_threads(threads, [&](int thread) { share(call, thread); });
      }
    };
  }

  std::vector<std::byte> expected_;
};

// Each peer in its fastest setting, with its output checked.
std::vector<Rival> checked_peers(const Session& session, Contest& contest) {
  std::vector<Rival> peers{contest.fbgemm_among(fbgemm::prefetch_distances)};
  contest.check(peers.front(), [&] { return contest.output.view.data; });
  if (session.guests == nullptr) return peers;
  std::map<std::string, std::vector<Rival>> settings;
  for (Rival& guest : invite(*session.guests, contest.cell, contest.table, contest.batches)) {
    settings[guest.peer].push_back(std::move(guest));
  }
  for (auto& [peer, own_settings] : settings) {
    peers.push_back(contest.best_of(std::move(own_settings)));
    contest.check(peers.back(), session.guests->output);
  }
  return peers;
}

CellResult compare(Session& session, const std::string& suite, const Cell& planned) {
  Contest contest(session, planned);
  const int threads = planned.threads;
  const auto peers = checked_peers(session, contest);
  std::vector<Rival> limits;
  for (int count = 1; count <= threads; ++count) limits.push_back(contest.limit(count));
  std::vector<Rival> rivals{contest.ours(threads),
                            contest.fbgemm_among({&fbgemm::default_prefetch, 1}),
                            contest.best_of(limits)};
  const std::size_t first_peer = rivals.size();
  rivals.insert(rivals.end(), peers.begin(), peers.end());
  if (session.try_prefetch) {
    std::vector<Rival> settings;
    for (const auto prefetch : prefetch_settings()) {
      settings.push_back(contest.ours(threads, prefetch));
    }
    rivals.push_back(contest.best_of(settings));
  }

  const Budget budget = Budget{}.times(session.effort);
  const auto samples = interleave(rivals, contest.refresh, budget);
  const auto lookups = static_cast<double>(contest.batches.calls * contest.batches.lookups);
  const auto timing = [&](std::size_t i) {
    return Timing{rivals[i].peer, rivals[i].setting, 1e9 * median(samples[i]) / lookups,
                  ratio(samples[i], samples[0])};
  };
  CellResult result{suite, contest.cell, timing(0).ns, timing(1), timing(2), {}};
  // The default is one of FBGEMM's settings too, and sometimes beats the one that was chosen.
  std::size_t best = timing(1).ratio < timing(first_peer).ratio ? 1 : first_peer;
  result.peers.push_back(timing(best));
  for (auto i = first_peer + 1; i < first_peer + peers.size(); ++i) {
    result.peers.push_back(timing(i));
    if (timing(i).ratio < timing(best).ratio) best = i;
  }
  std::ranges::sort(result.peers, {}, &Timing::ratio);
  if (session.try_prefetch) result.best_prefetch = timing(rivals.size() - 1);
  if (timing(best).ratio < recheck_below) {
    const auto again = interleave({rivals[0], rivals[best]}, contest.refresh, budget.times(3));
    result.recheck = ratio(again[1], again[0]);
  }
  return result;
}

}  // namespace

std::vector<Cell> selected_cells(Session& session, const std::string& suite) {
  auto cells = cells_of(suite, session.seed);
  std::erase_if(cells, [&](const Cell& cell) { return !session.filter.allows(cell); });
  if (cells.empty()) session.report.skip(suite + ": no cell passes the filters");
  const auto without_trace = std::erase_if(cells, [&](const Cell& cell) {
    return cell.pattern == Pattern::trace && session.trace.indices.empty();
  });
  if (without_trace > 0) {
    session.report.skip(std::to_string(without_trace) + " cells of " + suite + ": no --trace");
  }
  return cells;
}

bool Filter::allows(const Cell& cell) const {
  const auto bytes = cell.pattern == Pattern::trace ? 0 : cell.table_bytes;
  return cell.id % every == 0 && among(ids, cell.id) && among(formats, bagjit::name(cell.format)) &&
         among(widths, cell.width) && among(table_bytes, bytes) &&
         among(patterns, name(cell.pattern)) && among(threads, cell.threads) &&
         among(batches, cell.bags) && tables.empty() &&
         (cell.mean_length > 0 ? among(lengths, name(Lengths::ragged)) : lengths.empty());
}

void compare_cells(Session& session, const std::string& suite) {
  const auto cells = selected_cells(session, suite);
  for (std::size_t done = 0; const Cell& cell : cells) {
    Report::progress(suite, done++, cells.size());
    session.report.add(compare(session, suite, cell));
  }
  if (suite != "scalar") session.report.summarize(suite);
}

void measure_scaling(Session& session, const std::string& suite) {
  GeometricMean ours;
  GeometricMean limit;
  for (const Cell& cell : selected_cells(session, suite)) {
    Contest contest(session, cell);
    const auto samples =
        interleave({contest.ours(1), contest.ours(2), contest.limit(1), contest.limit(2)},
                   contest.refresh, Budget{}.times(2 * session.effort));
    ours.add(ratio(samples[0], samples[1]));
    limit.add(ratio(samples[2], samples[3]));
  }
  if (ours.count == 0) return;
  session.report.add({suite, "the limit, gain from two threads", limit.value(), "x"});
  session.report.add({suite, "forward, gain from two threads", ours.value(), "x", limit.value()});
}

}  // namespace bench::peers
