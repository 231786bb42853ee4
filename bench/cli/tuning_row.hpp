// Fits the library's tuning to this processor.
#pragma once

#include <string>

namespace bagjit::cli {

// A row for codegen/kernel/tuning.cpp. Each candidate is timed `rounds` times.
std::string fit_tuning_row(int rounds);

}  // namespace bagjit::cli
