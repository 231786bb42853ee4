#include "files/partial_file.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <ctime>
#include <memory>

#include "kernel/hash.hpp"

namespace bagjit::files {
namespace {

// A name is this, 16 hexadecimal digits for the host, and 16 for the writer.
constexpr std::string_view partial_prefix = "bagjit-partial-";
constexpr std::size_t digits_each = 16;
// Some shared file systems show no host the locks of another, so its files must also lie still.
constexpr std::time_t seconds_until_abandoned = 3600;

// Containers on one kernel share it, as they share their locks.
std::uint64_t host_number() {
  std::array<char, 36> boot{};
  const int file = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
  if (file < 0 || ::read(Descriptor(file), boot.data(), boot.size()) <= 0)
    gethostname(boot.data(), boot.size());
  std::uint64_t number = 0;
  for (const char each : boot) number = scramble(number + each);
  return number;
}

std::string new_partial_name() {
  static std::atomic<std::uint64_t> count = 0;
  const auto now = std::chrono::system_clock::now().time_since_epoch().count();
  std::array<char, 2 * digits_each + 1> digits{};
  std::snprintf(digits.data(), digits.size(), "%016lx%016lx", host_number(),
                scramble(scramble(scramble(now) + getpid()) + count++));
  return std::string(partial_prefix) + digits.data();
}

bool is_partial_name(std::string_view name) {
  return name.starts_with(partial_prefix) &&
         name.size() == partial_prefix.size() + 2 * digits_each &&
         name.find_first_not_of("0123456789abcdef", partial_prefix.size()) == name.npos;
}

// Whatever cannot be removed, such as another user's file, is in nobody's way.
void remove_abandoned(const std::filesystem::path& folder, std::string_view own_name) {
  const std::string_view from_this_host = own_name.substr(0, own_name.size() - digits_each);
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(opendir(folder.c_str()), closedir);
  if (listing == nullptr) return;
  const int place = dirfd(listing.get());
  while (const dirent* const entry = readdir(listing.get())) {
    const std::string_view name = entry->d_name;
    struct stat status {};
    if (!is_partial_name(name) ||
        fstatat(place, entry->d_name, &status, AT_SYMLINK_NOFOLLOW) != 0 ||
        !S_ISREG(status.st_mode))
      continue;
    const bool lies_still = std::time(nullptr) - status.st_mtime > seconds_until_abandoned;
    if (!name.starts_with(from_this_host) && !lies_still) continue;
    const int number = openat(place, entry->d_name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (number < 0) continue;
    const Descriptor file(number);
    if (flock(file, LOCK_SH | LOCK_NB) == 0) unlinkat(place, entry->d_name, 0);
  }
}

}  // namespace

PartialFile::PartialFile(const std::filesystem::path& folder, mode_t mode) {
  remove_abandoned(folder, new_partial_name());
  for (;;) {
    path_ = folder / new_partial_name();
    const int number = open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    if (number < 0 && errno == EEXIST) continue;
    require_success(number >= 0, "cannot create a file in its folder");
    file_ = Descriptor(number);
    // Until it is locked, another writer may take it for abandoned. Without locks, none does.
    const bool taken = flock(file_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    if (!taken && (access(path_.c_str(), F_OK) == 0 || errno != ENOENT)) return;
    unlink(path_.c_str());
  }
}

// The lock is given up by name, since a child that was forked meanwhile shares it.
PartialFile::~PartialFile() {
  if (!path_.empty()) unlink(path_.c_str());
  flock(file_, LOCK_UN);
}

void PartialFile::rename_to(const std::filesystem::path& path) {
  require_success(std::rename(path_.c_str(), path.c_str()) == 0, "cannot rename a new file to it");
  path_.clear();
}

}  // namespace bagjit::files
