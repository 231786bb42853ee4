// Progress on standard error: one line that changes in a terminal, and a line now and then in a
// log.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <iostream>

#include "bagjit/ids.hpp"
#include "commands.hpp"
#include "files/description.hpp"
#include "files/progress.hpp"
#include "kernel/layout.hpp"
#include "model/exporter.hpp"

namespace bagjit::tool {

class Meter final : public files::ProgressWatcher {
 public:
  // It watches this thread while it lives.
  Meter(const CommandLine& given, const char* step, std::int64_t bytes)
      : step_(step),
        total_(std::max<std::int64_t>(bytes, 1)),
        next_(Clock::now() + std::chrono::seconds(given.progress.empty() ? 1 : 0)) {
    files::progress_watcher = this;
  }
  Meter(const Meter&) = delete;
  ~Meter() override {
    files::progress_watcher = nullptr;
    if (!is_shown_) return;
    if (std::uncaught_exceptions() == 0) show(100);
    if (in_terminal_) std::fputc('\n', stderr);
  }

  void advance(std::int64_t bytes) override {
    done_ += bytes;
    if (Clock::now() < next_) return;
    next_ = Clock::now() + std::chrono::milliseconds(in_terminal_ ? 100 : 5000);
    is_shown_ = true;
    show(std::min<std::int64_t>(done_ * 100 / total_, 99));
  }

 private:
  using Clock = std::chrono::steady_clock;

  void show(std::int64_t percent) const {
    std::fprintf(stderr, in_terminal_ ? "\r%s: %ld%%" : "%s: %ld%%\n", step_, percent);
  }

  const char* step_;
  std::int64_t total_;
  std::int64_t done_ = 0;
  Clock::time_point next_;
  bool in_terminal_ = isatty(STDERR_FILENO) != 0;
  bool is_shown_ = false;
};

// Saves it as --output, and prints its version.
inline void save_output(const CommandLine& given, const Model& model, bool unused_rows = false) {
  std::int64_t bytes = 0;
  for (const ModelTable& named : model.tables) {
    const Table& table = named.table;
    const std::int64_t rows =
        table.ids != nullptr && !unused_rows ? std::ssize(table.ids->ids()) : table.weight.rows;
    bytes += (named.read_rows != nullptr ? 1 : 2) * rows *
             layout(named.saved_as.value_or(table.weight.format)).row_bytes(table.weight.width);
  }
  std::uint64_t version = 0;
  {
    const Meter meter(given, "writing", bytes);
    version = save_rows(given.output[0], model, unused_rows);
  }
  std::cout << "saved version " << files::hexadecimal(version) << '\n';
}

}  // namespace bagjit::tool
