#include "model/memory_ceiling.hpp"

#include <algorithm>
#include <fstream>
#include <limits>
#include <sstream>

#include "kernel/fail.hpp"

namespace bagjit {
namespace {

constexpr std::int64_t unlimited = std::numeric_limits<std::int64_t>::max() / 4;

// The number that follows `label` in a file, or that starts it. "max" is none.
std::int64_t number_in(const std::string& path, const std::string& label, std::int64_t otherwise) {
  std::ifstream file(path);
  for (std::string word; word != label && file >> word;) {
  }
  std::int64_t number = 0;
  return file >> number ? std::min(number, unlimited) : otherwise;
}

// The least of one setting in a group and those above it. A container sees only its own part of
// the tree, and there the root is its group.
std::int64_t least_above(const std::string& mount, std::string group, const char* setting) {
  for (std::int64_t least = unlimited;; group.resize(group.rfind('/'))) {
    least = std::min(least, number_in(mount + group + "/" + setting, "", unlimited));
    if (group.find('/') == std::string::npos) return least;
  }
}

}  // namespace

std::int64_t memory_ceiling(const std::string& root) {
  const std::string machine = root + "/proc/meminfo";
  std::int64_t memory = number_in(machine, "MemTotal:", unlimited >> 10) << 10;
  std::int64_t swap = number_in(machine, "SwapTotal:", 0) << 10;
  std::int64_t both = unlimited;
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    std::istringstream fields(line);
    std::string number;
    std::string controllers;
    std::string group;
    std::getline(std::getline(std::getline(fields, number, ':'), controllers, ':'), group);
    const std::string mount = root + "/sys/fs/cgroup/" + controllers;
    if (controllers.empty()) {
      memory = std::min(memory, least_above(mount, group, "memory.max"));
      swap = std::min(swap, least_above(mount, group, "memory.swap.max"));
    } else if (controllers.find("memory") != std::string::npos) {
      memory = std::min(memory, least_above(mount, group, "memory.limit_in_bytes"));
      both = least_above(mount, group, "memory.memsw.limit_in_bytes");
    }
  }
  return std::min(memory + swap, both);
}

void require_memory(std::int64_t bytes, const char* advice) {
  if (bytes < least_checked_bytes) return;
  const std::int64_t ceiling = memory_ceiling();
  const std::int64_t held = number_in("/proc/self/status", "RssAnon:", 0) << 10;
  if (bytes <= ceiling - held) return;
  fail(ErrorCode::out_of_memory,
       "it needs %ld MiB, the machine or container allows %ld, and the process holds %ld: %s",
       bytes >> 20, ceiling >> 20, held >> 20, advice);
}

}  // namespace bagjit
