// The command line.
#pragma once

#include <vector>

#include "settings.hpp"

namespace bagjit::cli {

struct CommandLine {
  std::vector<Settings> runs{};  // none after --help, --version or a usage error, all printed
  int exit_code = 0;
};

CommandLine parse_command_line(int argc, const char* const* argv);

}  // namespace bagjit::cli
