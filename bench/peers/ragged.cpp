// Bags of geometric lengths on one table, beside FBGEMM and the release.
#include <array>
#include <map>

#include "fbgemm.hpp"
#include "race.hpp"
#include "suites.hpp"

namespace bench::peers {
namespace {

RaceResult compare(Session& session, const std::string& suite, const Cell& cell,
                   const Version* release) {
  Batches batches(cell, {});
  const auto table = session.table.view(cell.format, batches.rows, cell.width);
  const OwnedMatrix output(cell.output, batches.bags, cell.width);
  const auto calls = batches.arrays();
  const auto rival = [&](const Version& version) {
    return per_lookup("bagjit", "", batches,
                      version.forward(std::array{Rows(table)}, calls, output.view));
  };
  std::vector<Rival> settings;
  for (const int prefetch : fbgemm::prefetch_distances) {
    const auto work = [&, kernel = fbgemm::forward(cell, prefetch)] {
      for (const Arrays& call : calls) {
        kernel(cell.bags, call.offsets.back(), table.rows, table.data, call.indices,
               call.offsets.data(), call.weights, output.view.data);
      }
    };
    settings.push_back(per_lookup("fbgemm", "prefetch " + std::to_string(prefetch), batches, work));
  }
  Field field{rival(present), {fastest(settings, [&] { batches.refresh(); })}};

  const auto expected = output.written_by(field.ours.sample);
  require_agreement(
      {expected.data(), cell.output, cell.bags, cell.width},
      {output.written_by(field.peers[0].sample).data(), cell.output, cell.bags, cell.width},
      label(cell) + ": FBGEMM");
  if (release != nullptr) {
    field.release = rival(*release);
    require_same_bits(expected, output.written_by(field.release->sample), label(cell) + ": 0.2.0");
  }
  return race(suite, cell, field, batches, Budget{.min_rounds = 15}.times(session.effort));
}

bool is_short_and_narrow(const Cell& cell) {
  return cell.mean_length <= 2 && bagjit::row_bytes(cell.format, cell.width) <= 128;
}

}  // namespace

void compare_ragged(Session& session, const std::string& suite) {
  struct Group {
    Standing fbgemm;
    Standing release;
  };
  std::map<std::pair<bool, bagjit::Format>, Group> groups;
  const Version* const release = load_release(session.report);
  const auto cells = selected_cells(session, suite);
  for (std::size_t done = 0; const Cell& cell : cells) {
    Report::progress(suite, done++, cells.size());
    const auto result = compare(session, suite, cell, release);
    session.report.add(result);
    for (const bool only_short : {false, true}) {
      if (only_short && !is_short_and_narrow(cell)) continue;
      Group& group = groups[{only_short, cell.format}];
      group.fbgemm.add(cell, result.peers.front().ratio);
      group.release.add(cell, result.over_release);
    }
  }
  for (const auto& [key, group] : groups) {
    const auto& [only_short, format] = key;
    const std::string name =
        bagjit::name(format) + std::string(only_short ? ", means to 2 and rows to 128 B," : "");
    group.fbgemm.report(session.report, suite, name + " against FBGEMM",
                        only_short ? std::optional(1.4) : std::nullopt);
    group.release.report(session.report, suite, name + " against 0.2.0");
  }
}

}  // namespace bench::peers
