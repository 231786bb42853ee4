// FP8 forward, beside FBGEMM's and beside our own int8 on as many rows.
#include "bagjit/prepared.hpp"
#include "fbgemm.hpp"
#include "suites.hpp"

namespace bench::peers {
namespace {

using bagjit::Format;

constexpr std::array fp8_formats{Format::fp8_e4m3, Format::fp8_e5m2, Format::fp8_tbe};

Rival ours(const bagjit::Table& table, const Batches& batches, const OwnedMatrix& output) {
  const bagjit::PreparedForward operation({&table, 1}, {},
                                          {.index_type = bagjit::IndexType::int32});
  return timed("bagjit", "", [&, operation] {
    for (std::int64_t call = 0; call < batches.calls; ++call) {
      const auto lookups = batches.describe(call);
      operation.run({lookups.indices, lookups.bags}, output.view);
    }
  });
}

Rival theirs(const bagjit::Matrix& table, Batches& batches, const OwnedMatrix& output) {
  std::vector<Rival> settings;
  for (const bool autovec : {false, true}) {
    settings.push_back(
        timed("fbgemm", "", [&, table, kernel = fbgemm::fp8_forward(table.width, autovec)] {
          for (std::int64_t call = 0; call < batches.calls; ++call) {
            kernel(batches.bags, batches.lookups, table.rows, table.data,
                   batches.indices(call).data(), batches.offsets(call).data(), nullptr,
                   output.view.data);
          }
        }));
  }
  return fastest(settings, [&] { batches.refresh(); });
}

// FBGEMM's time and then int8's, over that of each FP8 format.
std::array<std::array<double, 2>, 3> compare(Session& session, const Cell& cell) {
  Batches batches(cell, {});
  const OwnedMatrix output(Format::fp32, batches.bags, cell.width);
  const OwnedMatrix their_output(Format::fp32, batches.bags, cell.width);
  const auto table = [&](Format format) {
    return session.table.view(format, batches.rows, cell.width);
  };
  std::vector rivals{theirs(table(Format::fp8_tbe), batches, their_output),
                     ours(table(Format::int8), batches, output)};
  for (const Format format : fp8_formats) rivals.push_back(ours(table(format), batches, output));
  rivals.front().sample();
  rivals.back().sample();
  require_agreement(output.view, their_output.view, "FBGEMM's FP8");
  const auto samples = interleave(
      rivals, [&] { batches.refresh(); }, Budget{}.times(session.effort));
  std::array<std::array<double, 2>, 3> ratios{};
  for (std::size_t f = 0; f < ratios.size(); ++f)
    ratios[f] = {ratio(samples[0], samples[f + 2]), ratio(samples[1], samples[f + 2])};
  return ratios;
}

}  // namespace

void compare_fp8(Session& session, const std::string& suite) {
  std::array<GeometricMean, 3> over_fbgemm;
  std::array<GeometricMean, 3> over_int8;
  double worst = INFINITY;
  for (const std::int64_t bytes : {256 * kib, gib}) {
    for (const std::int64_t width : {32, 64, 128, 256}) {
      for (const std::int64_t length : {1, 20}) {
        const Cell cell{.format = Format::fp8_tbe,
                        .output = Format::fp32,
                        .width = width,
                        .table_bytes = bytes,
                        .length = length};
        const auto ratios = compare(session, cell);
        for (std::size_t f = 0; f < ratios.size(); ++f) {
          over_fbgemm[f].add(ratios[f][0]);
          worst = std::min(worst, ratios[f][0]);
          if (bytes != gib) continue;
          over_int8[f].add(ratios[f][1]);
          session.report.add({suite,
                              std::string(name(fp8_formats[f])) + " w" + std::to_string(width) +
                                  " 1G 2048x" + std::to_string(length) + " against int8",
                              ratios[f][1], "x"});
        }
      }
    }
  }
  for (std::size_t f = 0; f < fp8_formats.size(); ++f) {
    const std::string format = name(fp8_formats[f]);
    session.report.add({suite, format + " against FBGEMM's FP8", over_fbgemm[f].value(), "x", 2});
    session.report.add({suite, format + " against int8, on 1 GiB", over_int8[f].value(), "x", 1});
  }
  session.report.add({suite, "the worst cell against FBGEMM's FP8", worst, "x", 2});
}

}  // namespace bench::peers
