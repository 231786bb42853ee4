// bagjit-bench: runs, checks and times the library on a file or on a seeded workload.
#include <csignal>
#include <exception>
#include <iostream>
#include <stdexcept>

#include "flags.hpp"
#include "measure.hpp"
#include "tuning_row.hpp"

namespace bagjit::cli {
namespace {

std::vector<Record> measure_all(const std::vector<Settings>& runs) {
  Progress progress(runs.size());
  std::vector<Record> records;
  for (const Settings& run : runs) {
    records.push_back(measure(run));
    progress.advance();
  }
  return records;
}

void print_tuning(PrefetchTrial tuning, const std::string& row, bool json) {
  const std::string setting = "BAGJIT_PREFETCH=" + tuning.best;
  if (json) {
    tuning.workload.insert(tuning.workload.end(), {{"prefetch", tuning.best},
                                                   {"ns_per_lookup", tuning.best_ns_per_lookup},
                                                   {"setting", setting},
                                                   {"row", row}});
    print_json(tuning.workload, "candidates", tuning.candidates);
    return;
  }
  for (Record& candidate : tuning.candidates) {
    candidate.insert(candidate.begin(), tuning.workload.begin(), tuning.workload.end());
  }
  print_table(tuning.candidates);
  std::cout << "\nThis processor's row of the library's tuning:\n"
            << row << "\n\n"
            << setting << '\n';
}

void run(const std::vector<Settings>& runs) {
  const Settings& first = runs.front();
  if (first.command == Command::tune) {
    PrefetchTrial trial = tune(first);  // first, since it refuses bad input
    print_tuning(std::move(trial), fit_tuning_row(first.repeats), first.json);
  } else if (first.json) {
    print_json(measure_all(runs));
  } else {
    print_table(measure_all(runs));
  }
  if (!std::cout.flush()) throw std::runtime_error("cannot write to standard output");
}

}  // namespace
}  // namespace bagjit::cli

int main(int argc, char** argv) {
  // Past a limit on file size, a write then fails with a message and leaves no partial file.
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    const auto command_line = bagjit::cli::parse_command_line(argc, argv);
    if (!command_line.runs.empty()) bagjit::cli::run(command_line.runs);
    return command_line.exit_code;
  } catch (const std::exception& error) {
    std::cerr << "bagjit-bench: error: " << error.what() << '\n';
    return 1;
  }
}
