// The request suite's lines on stdout.
#include <cstdio>
#include <functional>

#include "report.hpp"

namespace bench::peers {
namespace {

using Chosen = std::function<bool(const RequestCell&)>;

void print_means(const std::vector<RequestResult>& results, std::size_t form,
                 const std::string& title, const Chosen& chosen) {
  const auto has = [&](const RequestResult& result) {
    return form < result.forms.size() && chosen(result.cell);
  };
  const auto mean = [&](std::int64_t least_batch, std::int64_t most_batch, double Latency::*at) {
    GeometricMean speed;
    for (const RequestResult& result : results) {
      const auto& cell = result.cell;
      if (has(result) && cell.batch >= least_batch && cell.batch <= most_batch) {
        speed.add(result.speedup(form, at));
      }
    }
    return speed;
  };
  const auto print = [](const GeometricMean& speed) {
    speed.count == 0 ? std::printf(" %7s", "-") : std::printf(" %6.2fx", speed.value());
  };
  if (mean(1, 256, &Latency::p50).count == 0) return;
  std::printf("%-12s", title.c_str());
  for (const std::int64_t batch : {1, 16, 64, 256}) print(mean(batch, batch, &Latency::p50));
  print(mean(64, 256, &Latency::p50));
  print(mean(1, 256, &Latency::p50));
  print(mean(1, 256, &Latency::p99));
  const RequestResult* worst = nullptr;
  int lost = 0;
  for (const RequestResult& result : results) {
    if (!has(result)) continue;
    lost += static_cast<int>(result.speedup(form) < 1);
    if (worst == nullptr || result.speedup(form) < worst->speedup(form)) worst = &result;
  }
  std::printf(" %8d  %.2fx, %d %s\n", lost, worst->speedup(form), worst->cell.id,
              label(worst->cell).c_str());
}

// Means keep the first measurement. The count and the worst cell use the second.
void print_losses(const std::vector<RequestResult>& results, const char* rival,
                  const std::function<double(const RequestResult::Speed&)>& ratio) {
  const auto settled = [&](const RequestResult& result) { return ratio(result.settled()); };
  const auto print = [&](const char* title, const Chosen& chosen) {
    GeometricMean mean;
    int lost = 0;
    const RequestResult* worst = nullptr;
    for (const RequestResult& result : results) {
      if (!chosen(result.cell)) continue;
      mean.add(ratio(result.speed));
      lost += static_cast<int>(settled(result) < clear_loss);
      if (worst == nullptr || settled(result) < settled(*worst)) worst = &result;
    }
    if (worst == nullptr) return;
    std::printf("  %-10s %6.2fx, %3d of %3d under %.2fx, worst %.2fx, %d %s\n", title, mean.value(),
                lost, mean.count, clear_loss, settled(*worst), worst->cell.id,
                label(worst->cell).c_str());
  };
  std::printf("\nprepared against %s, with losses measured again\n", rival);
  print("all", [](const RequestCell& /*cell*/) { return true; });
  for (const Lengths lengths : all_lengths) {
    print(name(lengths), [&](const RequestCell& cell) { return cell.lengths == lengths; });
  }
}

}  // namespace

void Report::add(const RequestResult& result) {
  erase_progress();
  if (requests_.empty()) {
    std::printf("\n%-38s %28s", "requests: p50 and p99 in ns", "FBGEMM, its prefetch");
    if (result.release) std::printf(" | %14s", "0.2.0, over it");
    for (const auto& form : result.forms) std::printf(" | %23s", form.name.c_str());
    std::puts("");
  }
  std::printf("%3d %-35s %8.0f %8.0f %9s", result.cell.id, label(result.cell).c_str(),
              1e9 * result.fbgemm.p50, 1e9 * result.fbgemm.p99, result.fbgemm_prefetch.c_str());
  if (result.release) {
    std::printf(" | %8.0f %4.2fx", 1e9 * result.release->p50, *result.speed.over_release);
  }
  for (std::size_t form = 0; form < result.forms.size(); ++form) {
    const Latency& latency = result.forms[form].latency;
    std::printf(" | %8.0f %8.0f %4.2fx", 1e9 * latency.p50, 1e9 * latency.p99,
                result.speedup(form));
  }
  if (const auto& again = result.recheck) {
    std::printf(" again %.2fx FBGEMM", again->over_fbgemm);
    if (again->over_release) std::printf(", %.2fx 0.2.0", *again->over_release);
  }
  std::puts("");
  std::fflush(stdout);
  requests_.push_back(result);
}

void Report::summarize_requests() const {
  if (requests_.empty()) return;
  std::printf("\n%zu cells, speed over the FBGEMM loop at p50\n%-12s", requests_.size(), "batch");
  for (const char* column : {"1", "16", "64", "256", "64+256", "all", "at p99"}) {
    std::printf(" %7s", column);
  }
  std::puts(" under 1x  worst");
  for (std::size_t form = 0; form < requests_.front().forms.size(); ++form) {
    print_means(requests_, form, requests_.front().forms[form].name,
                [](const RequestCell& /*cell*/) { return true; });
    using enum bagjit::Format;
    for (const auto format : {fp32, bf16, int8, int4}) {
      print_means(requests_, form, std::string("  ") + bagjit::name(format),
                  [&](const RequestCell& cell) { return cell.format == format; });
    }
    for (const Lengths lengths : all_lengths) {
      print_means(requests_, form, std::string("  ") + name(lengths),
                  [&](const RequestCell& cell) { return cell.lengths == lengths; });
    }
  }
  print_losses(requests_, "FBGEMM", [](const auto& speed) { return speed.over_fbgemm; });
  if (!requests_.front().release) return;
  print_losses(requests_, "0.2.0", [](const auto& speed) { return *speed.over_release; });
}

}  // namespace bench::peers
