// The id map with ten million ids, beside a loop over each of two well-known hash tables. All three
// are on huge pages.
#include <absl/container/flat_hash_map.h>

#include <bagjit/bagjit.hpp>
#include <boost/unordered/unordered_flat_map.hpp>
#include <cstdio>
#include <map>
#include <stdexcept>

#include "split_mix.hpp"
#include "timing.hpp"

namespace {

using Ids = std::vector<std::int64_t>;

constexpr std::int64_t id_count = 10'000'000;
constexpr std::int64_t batch = 1 << 16;

std::map<void*, bagjit::TableMemory> allocations;

template <class T>
struct HugePages {
  using value_type = T;

  HugePages() = default;
  template <class Other>
  HugePages(const HugePages<Other>& /*other*/) {}
  T* allocate(std::size_t count) {
    bagjit::TableMemory memory(count * sizeof(T));
    return static_cast<T*>(allocations.emplace(memory.data(), std::move(memory)).first->first);
  }
  void deallocate(T* memory, std::size_t /*count*/) { allocations.erase(memory); }
  bool operator==(const HugePages&) const = default;
};

template <template <class...> class Map, template <class> class Hash>
using Peer = Map<std::int64_t, std::int32_t, Hash<std::int64_t>, std::equal_to<>,
                 HugePages<std::pair<const std::int64_t, std::int32_t>>>;

template <class Map>
bench::Rival loop_over(const char* name, Map& map, const Ids& all, const Ids& ids, Ids& rows) {
  map.reserve(all.size());
  for (std::int32_t row = 0; const std::int64_t id : all) map.emplace(id, row++);
  return bench::timed(name, "", [&] {
    for (std::size_t i = 0; i < ids.size(); ++i) {
      const auto found = map.find(ids[i]);
      rows[i] = found == map.end() ? bagjit::no_row : found->second;
    }
  });
}

bagjit::IdMap map_of(const Ids& all) {
  bagjit::IdMap map(id_count);
  Ids rows(batch);
  for (std::span rest(all); !rest.empty(); map.end_step()) {
    const auto some = rest.first(std::min<std::size_t>(batch, rest.size()));
    map.admit(some, std::span(rows).first(some.size()), {}, {.threads = 1});
    rest = rest.subspan(some.size());
  }
  return map;
}

void run() {
  bench::Random random(1);
  // Random, sequential, and multiples of 2^32.
  std::array<Ids, 3> all;
  for (std::int64_t i = 0; i < id_count; ++i) {
    all[0].push_back(static_cast<std::int64_t>(random.next()));
    all[1].push_back(i);
    all[2].push_back(i << 32);
  }
  const std::array maps{map_of(all[0]), map_of(all[1]), map_of(all[2])};
  std::array<Ids, 3> ids{Ids(batch), Ids(batch), Ids(batch)};
  Ids rows(batch);
  std::vector<bench::Rival> rivals;
  for (std::size_t kind = 0; kind < maps.size(); ++kind) {
    rivals.push_back(bench::timed(
        "bagjit", "", [&, kind] { maps[kind].find(ids[kind], rows, {}, {.threads = 1}); }));
  }
  Peer<absl::flat_hash_map, absl::Hash> abseil;
  Peer<boost::unordered_flat_map, boost::hash> boost;
  rivals.push_back(loop_over("absl::flat_hash_map", abseil, all[0], ids[0], rows));
  rivals.push_back(loop_over("boost::unordered_flat_map", boost, all[0], ids[0], rows));

  std::printf("%s\n%.1f bytes a row\n", bagjit::cpu_name(),
              static_cast<double>(maps[0].bytes()) / id_count);
  for (const std::int64_t unknown : {0, 10, 100}) {  // in a hundred
    const auto refresh = [&] {
      for (std::int64_t i = 0; i < batch; ++i) {
        const bool is_known = random.below(100) >= unknown;
        const auto place = random.below(id_count);
        for (std::size_t kind = 0; kind < all.size(); ++kind)
          ids[kind][i] = is_known ? all[kind][place] : ~all[kind][place];
      }
    };
    refresh();
    rivals[0].sample();
    const Ids expected(rows.begin(), rows.end());
    for (const bench::Rival& rival : rivals) {
      rival.sample();
      if (rows != expected) throw std::runtime_error(rival.peer + " gave other rows");
    }
    const auto times = bench::interleave(rivals, refresh, {.min_rounds = 21});
    std::printf(
        "%jd%% unknown ids: %.1f ns an id; sequential ids take %.2fx that, multiples of 2^32 "
        "%.2fx\n",
        unknown, 1e9 * bench::median(times[0]) / batch, bench::ratio(times[1], times[0]),
        bench::ratio(times[2], times[0]));
    for (const std::size_t peer : {3, 4})
      std::printf("  %.2fx as fast as %s\n", bench::ratio(times[peer], times[0]),
                  rivals[peer].peer.c_str());
  }
}

}  // namespace

int main() try { run(); } catch (const std::exception& error) {
  std::fprintf(stderr, "bagjit-ids: %s\n", error.what());
  return 1;
}
