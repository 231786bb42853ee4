// max_norm. It is plain C++ on every instruction set, since a general p needs pow.
#include <cmath>

#include "bagjit/forward.hpp"
#include "batch/groups.hpp"
#include "portable/codecs.hpp"

namespace bagjit {
namespace {

// Calls visit(values, first column) on each piece of a row.
template <class Real, class Visit>
void for_pieces(const Rows& table, const void* row, Visit visit) {
  std::array<Real, 256> values;  // NOLINT(*-member-init): loaded before it is read
  for (std::int64_t first = 0; first < table.width; first += std::ssize(values)) {
    const auto count = static_cast<int>(std::min(table.width - first, std::ssize(values)));
    portable::load(table.format, row, first, count, values.data());
    visit(std::span(values.data(), count), first);
  }
}

// In fp64, so that a row of large fp32 values does not overflow.
double norm_of(const Rows& table, const void* row, double p) {
  double total = 0;
  for_pieces<double>(table, row, [&](std::span<double> values, std::int64_t /*first*/) {
    for (const double x : values) {
      if (p == 2) {
        total += x * x;
      } else if (std::isinf(p)) {
        total = std::isnan(x) ? x : std::max(total, std::abs(x));
      } else {
        total += p == 1 ? std::abs(x) : std::pow(std::abs(x), p);
      }
    }
  });
  if (p == 2) return std::sqrt(total);
  return std::isinf(p) ? total : std::pow(total, 1 / p);
}

template <class Real>
void scale(const Rows& table, void* row, double factor) {
  for_pieces<Real>(table, row, [&](std::span<Real> values, std::int64_t first) {
    for (Real& x : values) x *= static_cast<Real>(factor);
    portable::store(table.format, row, first, static_cast<int>(values.size()), values.data());
  });
}

void renorm_part(const Rows& table, const Part& part, const RenormOptions& options) {
  for (std::int64_t segment = 0; segment < part.segments; ++segment) {
    void* row = table.at(part.row(segment));
    const double norm = norm_of(table, row, options.norm_type);
    if (!(norm > options.max_norm)) continue;
    const double factor = options.max_norm / (norm + 1e-7);
    table.format == Format::fp64 ? scale<double>(table, row, factor)
                                 : scale<float>(table, row, factor);
  }
}

void check(const RenormOptions& options) {
  if (!(options.max_norm >= 0)) {
    fail(ErrorCode::invalid_argument, "max_norm = %g: must not be negative", options.max_norm);
  }
  if (!(options.norm_type > 0)) {
    fail(ErrorCode::invalid_argument, "norm_type = %g: must be above 0", options.norm_type);
  }
}

}  // namespace

Report renorm(const MutableMatrix& table, const Lookups& lookups, const RenormOptions& options,
              const Execution& execution) {
  return with_call(execution, [&](Call& call) {
    check(options);
    const Rows rows = checked({"table"}, table, Accepts::floats);
    Groups groups(call, {&rows, 1});
    const Report report = groups.sort(lookups, rows);
    const std::span<const Part> parts = groups.parts();
    call.team.run(std::ssize(parts), [&](std::int64_t i) { renorm_part(rows, parts[i], options); });
    return report;
  });
}

}  // namespace bagjit
