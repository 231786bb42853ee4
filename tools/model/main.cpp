// bagjit-model: inspects, verifies, compacts and imports model files.
#include <getopt.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <iostream>
#include <string_view>

#include "bagjit/version.h"
#include "commands.hpp"

namespace bagjit::tool {
namespace {

constexpr const char* help = R"(usage: bagjit-model COMMAND ...

  inspect FILE [--json]                 Lists what a model or a delta holds, from its header.
  verify FILE [DELTA]...                Checks every hash of a model and its deltas, or of one delta.
  compact BASE DELTA... --output FILE   Folds deltas, in any order, into a new base.
  import [NAME=]FILE... --output FILE   Makes a model from the matrices in safetensors or .npy files.

import names a table after its tensor or its .npy file, or as NAME= says. Its options may be repeated:
  --table TABLE                 Takes only these.
  --format [TABLE=]FORMAT       Converts to fp32, bf16, fp16, fp64, int8, int4, int2, int8_tbe,
                                int4_tbe, int2_tbe, fp8_e4m3, fp8_e5m2 or fp8_tbe.
  --packed [TABLE=]FORMAT       The format that the rows of a uint8 matrix have already.
  --ids TABLE=FILE              A .npy list with the raw id of each row.
  --hashed TABLE                Its raw ids are hashed.
  --feature NAME=TABLE          Default: each table has one feature, of its own name.
  --pooling [FEATURE=]POOLING   sum, which is the default, mean, max, none or sequence.
  --attach NAME=FILE            Any bytes, such as the dense layers.

Work that takes over a second shows its progress on standard error, and with --progress all does.
The exit status is 0 for success, 1 for a failure, and 2 for a wrong command line.
)";

struct Option {
  const char* name;
  Words CommandLine::*uses;
  std::string_view commands;
  int argument = required_argument;
};

constexpr std::array options{
    Option{"output", &CommandLine::output, "compact import"},
    Option{"json", &CommandLine::json, "inspect", no_argument},
    Option{"progress", &CommandLine::progress, "verify compact import", no_argument},
    Option{"table", &CommandLine::table, "import"},
    Option{"format", &CommandLine::format, "import"},
    Option{"packed", &CommandLine::packed, "import"},
    Option{"ids", &CommandLine::ids, "import"},
    Option{"hashed", &CommandLine::hashed, "import"},
    Option{"feature", &CommandLine::feature, "import"},
    Option{"pooling", &CommandLine::pooling, "import"},
    Option{"attach", &CommandLine::attach, "import"}};

// `words` start with the command.
CommandLine parse(int count, char** words) {
  const std::string command = words[0];
  std::vector<option> known;
  for (const Option& each : options) known.push_back({each.name, each.argument, nullptr, 0});
  known.emplace_back();
  CommandLine given;
  opterr = 0;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): there is one thread
  for (int which = 0, kind = 0;
       (kind = getopt_long(count, words, "-:", known.data(), &which)) >= 0;) {
    if (kind == ':') throw UsageError(std::string(words[optind - 1]) + " needs a value");
    if (kind == '?') {
      const std::string word =
          optopt != 0 ? std::string{'-', static_cast<char>(optopt)} : words[optind - 1];
      throw UsageError(word + " is not an option");
    }
    if (kind == 0 && options[which].commands.find(command) == std::string_view::npos)
      throw UsageError(command + " takes no --" + options[which].name);
    (kind == 0 ? given.*options[which].uses : given.files)
        .emplace_back(optarg != nullptr ? optarg : "");
  }
  given.files.insert(given.files.end(), words + optind, words + count);
  if (given.files.empty()) throw UsageError(command + " needs a file");
  if ((command == "compact" || command == "import") && given.output.size() != 1)
    throw UsageError(command + " needs one --output");
  return given;
}

void run(int count, char** words) {
  const std::vector<std::string_view> all(words + 1, words + count);
  if (std::ranges::count(all, "--help") + std::ranges::count(all, "-h") != 0) {
    std::cout << help;
    return;
  }
  if (all.empty()) throw UsageError("a command is missing");
  if (all[0] == "--version") {
    std::cout << BAGJIT_VERSION "\n";
    return;
  }
  if (all[0] == "inspect") return inspect(parse(count - 1, words + 1));
  if (all[0] == "verify") return verify(parse(count - 1, words + 1));
  if (all[0] == "compact") return compact(parse(count - 1, words + 1));
  if (all[0] == "import") return import_tables(parse(count - 1, words + 1));
  throw UsageError(std::string(all[0]) + " is not a command");
}

}  // namespace
}  // namespace bagjit::tool

int main(int argc, char** argv) {
  // Past a limit on file size, a write then fails with a message and leaves no partial file.
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    bagjit::tool::run(argc, argv);
    if (!std::cout.flush()) throw std::runtime_error("cannot write to standard output");
    return 0;
  } catch (const bagjit::tool::UsageError& error) {
    std::cerr << "bagjit-model: " << error.what() << ": see bagjit-model --help\n";
    return 2;
  } catch (const std::exception& error) {
    std::cerr << "bagjit-model: error: " << error.what() << '\n';
    return 1;
  }
}
