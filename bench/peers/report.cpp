#include "report.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <sstream>
#include <stdexcept>

#include "bagjit/runtime.hpp"
#include "files/replace_file.hpp"

namespace bench::peers {
namespace {

using Json = nlohmann::ordered_json;

std::string size_text(std::int64_t bytes) {
  if (bytes >= gib) return std::to_string(bytes / gib) + "G";
  return bytes >= mib ? std::to_string(bytes / mib) + "M" : std::to_string(bytes / kib) + "K";
}

Json json_of(const Cell& cell) {
  return {{"id", cell.id},
          {"label", label(cell)},
          {"format", bagjit::name(cell.format)},
          {"output", bagjit::name(cell.output)},
          {"width", cell.width},
          {"table_bytes", cell.table_bytes},
          {"bags", cell.bags},
          {"length", cell.length},
          {"ragged", cell.ragged},
          {"mean_length", cell.mean_length},
          {"pattern", name(cell.pattern)},
          {"weighted", cell.weighted},
          {"pooled", cell.pooling != bagjit::Pooling::none},
          {"threads", cell.threads}};
}

Json json_of(const Timing& timing) {
  return {{"peer", timing.peer},
          {"setting", timing.setting},
          {"ns", timing.ns},
          {"ratio", timing.ratio}};
}

Json json_of(const CellResult& result) {
  Json json = json_of(result.cell);
  json["suite"] = result.suite;
  json["ns"] = result.ns;
  json["fbgemm_default"] = json_of(result.fbgemm_default);
  json["limit"] = json_of(result.limit);
  json["share_of_limit"] = result.share_of_limit();
  for (const Timing& peer : result.peers) json["peers"].push_back(json_of(peer));
  if (result.recheck) json["recheck"] = *result.recheck;
  return json;
}

Json json_of(const RaceResult& result) {
  Json json = json_of(result.cell);
  json["suite"] = result.suite;
  json["ns"] = result.ns;
  for (const Timing& peer : result.peers) json["peers"].push_back(json_of(peer));
  if (result.over_release) json["over_release"] = *result.over_release;
  return json;
}

Json json_of(const RequestResult::Speed& speed) {
  Json json{{"fbgemm", speed.over_fbgemm}};
  if (speed.over_release) json["release"] = *speed.over_release;
  return json;
}

Json json_of(const Latency& latency) {
  return {{"p50_ns", 1e9 * latency.p50}, {"p99_ns", 1e9 * latency.p99}, {"timed", latency.count}};
}

Json json_of(const RequestResult& result) {
  const RequestCell& cell = result.cell;
  Json json{{"id", cell.id},
            {"label", label(cell)},
            {"format", bagjit::name(cell.format)},
            {"width", cell.width == mixed_widths ? Json("mixed") : Json(cell.width)},
            {"tables", cell.tables},
            {"lengths", name(cell.lengths)},
            {"batch", cell.batch},
            {"fbgemm", json_of(result.fbgemm)}};
  json["fbgemm"]["prefetch"] = result.fbgemm_prefetch;
  for (const auto& form : result.forms) json["forms"][form.name] = json_of(form.latency);
  if (result.release) json["release"] = json_of(*result.release);
  if (result.recheck) json["recheck"] = json_of(*result.recheck);
  return json;
}

Json json_of(const Figure& figure) {
  Json json{{"suite", figure.suite},
            {"name", figure.name},
            {"value", figure.value},
            {"unit", figure.unit}};
  if (figure.at_least) json["at_least"] = *figure.at_least;
  if (figure.at_most) json["at_most"] = *figure.at_most;
  return json;
}

std::uintptr_t address(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

}  // namespace

std::string label(const Cell& cell) {
  std::string text = bagjit::name(cell.format);
  if (!is_quantized(cell.format) && cell.output != cell.format) {
    text += std::string(">") + bagjit::name(cell.output);
  }
  std::ostringstream lengths;
  if (cell.mean_length > 0) {
    lengths << "xg" << cell.mean_length;
  } else {
    lengths << (cell.ragged ? "x~" : "x") << cell.length;
  }
  text += " w" + std::to_string(cell.width) + " " + size_text(cell.table_bytes) + " " +
          std::to_string(cell.bags) + lengths.str() + " " + name(cell.pattern);
  if (cell.weighted) text += " weighted";
  if (cell.pooling == bagjit::Pooling::none) text += " unpooled";
  return text + " t" + std::to_string(cell.threads);
}

void Report::erase_progress() {
  if (isatty(STDERR_FILENO) != 0) std::fputs("\r\033[K", stderr);
}

void Report::progress(const std::string& suite, std::size_t done, std::size_t total) {
  if (isatty(STDERR_FILENO) == 0) return;
  constexpr int width = 40;
  std::fprintf(stderr, "\r\033[K%s [%-*s] %zu/%zu", suite.c_str(), width,
               std::string(done * width / total, '#').c_str(), done, total);
}

void Report::add(const CellResult& result) {
  erase_progress();
  if (cells_.empty() || cells_.back().suite != result.suite) {
    std::printf("\n%-54s %8s %7s %6s %-22s %6s %s\n", result.suite.c_str(), "ns", "default", "best",
                "peer", "limit", "setting");
  }
  const Timing& best = result.peers.front();
  std::printf("%3d %-50s %8.2f %6.2fx %5.2fx %-22s %5.0f%% %-8s", result.cell.id,
              label(result.cell).c_str(), result.ns, result.fbgemm_default.ratio, best.ratio,
              (best.peer + " " + best.setting).c_str(), 100 * result.limit.ratio,
              result.limit.setting.c_str());
  if (const auto& own = result.best_prefetch) {
    std::printf(" %s gains %.2fx", own->setting.c_str(), 1 / own->ratio);
  }
  if (result.recheck) std::printf(" again %.2fx", *result.recheck);
  if (result.settled_ratio() < 1) std::printf(" LOST");
  std::puts("");
  std::fflush(stdout);
  cells_.push_back(result);
}

void Report::add(const RaceResult& result) {
  erase_progress();
  if (races_.empty() || races_.back().suite != result.suite) {
    std::printf("\n%-48s %8s %7s  %s\n", result.suite.c_str(), "ns", "0.2.0", "peers");
  }
  std::printf("%3d %-44s %8.2f", result.cell.id, label(result.cell).c_str(), result.ns);
  result.over_release ? std::printf(" %6.2fx", *result.over_release) : std::printf(" %7s", "-");
  for (const Timing& peer : result.peers) {
    std::printf(" %5.2fx %s %s", peer.ratio, peer.peer.c_str(), peer.setting.c_str());
  }
  std::puts("");
  std::fflush(stdout);
  races_.push_back(result);
}

void Report::add(const Figure& figure) {
  erase_progress();
  if (figures_.empty() || figures_.back().suite != figure.suite) {
    std::printf("\n%s\n", figure.suite.c_str());
  }
  std::printf("  %-68s %9.2f %-4s", figure.name.c_str(), figure.value, figure.unit.c_str());
  if (figure.at_least) {
    std::printf(" at least %.3g%s", *figure.at_least,
                figure.value < *figure.at_least ? ": MISSED" : "");
  }
  if (figure.at_most) {
    std::printf(" at most %.4g%s", *figure.at_most,
                figure.value > *figure.at_most ? ": MISSED" : "");
  }
  std::puts("");
  std::fflush(stdout);
  figures_.push_back(figure);
}

void Report::skip(const std::string& what) {
  erase_progress();
  std::printf("skipped %s\n", what.c_str());
  skipped_.push_back(what);
}

void Report::summarize(const std::string& suite) const {
  erase_progress();
  for (int code = 0; code <= static_cast<int>(bagjit::Format::int2_tbe); ++code) {
    const auto format = static_cast<bagjit::Format>(code);
    GeometricMean by_default;
    GeometricMean best;
    GeometricMean limit;
    int lost = 0;
    for (const CellResult& result : cells_) {
      if (result.suite != suite || result.cell.format != format) continue;
      by_default.add(result.fbgemm_default.ratio);
      best.add(result.peers.front().ratio);
      if (result.cell.table_bytes >= gib) limit.add(result.share_of_limit());
      lost += static_cast<int>(result.settled_ratio() < 1);
    }
    if (best.count == 0) continue;
    std::printf("%-8s %3d cells: %.2fx FBGEMM's default, %.2fx the best peer, %d lost",
                bagjit::name(format), best.count, by_default.value(), best.value(), lost);
    if (limit.count > 0) std::printf(", %.0f%% of the limit from 1 GiB", 100 * limit.value());
    std::puts("");
  }
}

void Report::save(const std::string& path) const {
  Json json{{"version", 1},
            {"cpu", bagjit::cpu_name()},
            {"isa", bagjit::name(bagjit::default_isa())},
            {"cells", Json::array()},
            {"races", Json::array()},
            {"requests", Json::array()},
            {"figures", Json::array()},
            {"skipped", skipped_}};
  for (const auto& result : cells_) json["cells"].push_back(json_of(result));
  for (const auto& result : races_) json["races"].push_back(json_of(result));
  for (const auto& result : requests_) json["requests"].push_back(json_of(result));
  for (const auto& figure : figures_) json["figures"].push_back(json_of(figure));
  bagjit::files::replace_file(path, {json.dump(1), "\n"});
}

std::vector<Rival> invite(const Guests& guests, const Cell& cell, const bagjit::Matrix& table,
                          const Batches& batches) {
  Json json = json_of(cell);
  json.update({{"rows", table.rows},
               {"row_bytes", bagjit::row_bytes(table.format, table.width)},
               {"calls", batches.calls},
               {"lookups", batches.lookups},
               {"table", address(table.data)},
               {"indices", address(batches.indices(0).data())},
               {"offsets", address(batches.offsets(0).data())},
               {"weights", address(batches.weights())}});
  const char* const answer = guests.prepare(json.dump().c_str());
  if (answer == nullptr) throw std::runtime_error("a guest failed on " + label(cell));
  std::vector<Rival> rivals;
  for (const auto& guest : Json::parse(answer)) {
    rivals.push_back({guest["peer"], guest["setting"], [&guests, i = std::ssize(rivals)] {
                        const double seconds = guests.run(static_cast<int>(i));
                        if (seconds < 0) throw std::runtime_error("a guest failed");
                        return seconds;
                      }});
  }
  return rivals;
}

}  // namespace bench::peers
