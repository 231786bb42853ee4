// The commands of bagjit-model. Each throws if it fails.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

namespace bagjit::tool {

using Words = std::vector<std::string>;

// Each option is a list of its uses.
struct CommandLine {
  Words files;
  Words output, json, progress;
  Words table, format, packed, ids, hashed, pooling, feature, attach;
};

struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

void inspect(const CommandLine& given);
void verify(const CommandLine& given);
void compact(const CommandLine& given);
void import_tables(const CommandLine& given);

}  // namespace bagjit::tool
