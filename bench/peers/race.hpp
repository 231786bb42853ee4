// Cells in which the present code meets its peers and release 0.2.0, which tells a gain from a
// change of host.
#pragma once

#include <cmath>
#include <optional>
#include <string>
#include <vector>

#include "report.hpp"
#include "version.hpp"

namespace bench::peers {

inline const Version& present = bagjit_peers_version;

// Null if the build has no release, which the report then says.
const Version* load_release(Report& report);

// The samples of all rivals are in seconds a lookup.
struct Field {
  Rival ours;
  std::vector<Rival> peers;
  std::optional<Rival> release{};
};

// Times the work in seconds for each lookup that the batches then hold.
Rival per_lookup(std::string peer, std::string setting, const Batches& batches, Action work);

RaceResult race(const std::string& suite, const Cell& cell, const Field& field, Batches& batches,
                const Budget& budget);

// The mean and the worst of one ratio over some cells.
class Standing {
 public:
  void add(const Cell& cell, std::optional<double> ratio);
  // Reports nothing if no cell had the ratio.
  void report(Report& report, const std::string& suite, const std::string& name,
              std::optional<double> at_least = {}) const;

 private:
  GeometricMean mean_;
  double worst_ = INFINITY;
  Cell worst_cell_;
};

}  // namespace bench::peers
