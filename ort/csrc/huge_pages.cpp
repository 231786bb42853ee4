#include "huge_pages.hpp"

#include <sys/mman.h>

#include <fstream>
#include <string>

namespace bagjit::ort {
namespace {

constexpr std::uintptr_t huge_page = 2 << 20;
constexpr int advice_to_collapse = 25;  // MADV_COLLAPSE of Linux 6.1, which older headers lack

// Collapsing would overrule this setting.
bool are_allowed() {
  std::string setting;
  std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), setting);
  return !setting.empty() && setting.find("[never]") == std::string::npos;
}

}  // namespace

void prefer_huge_pages(const void* data, std::int64_t bytes) {
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t first = (address + huge_page - 1) / huge_page * huge_page;
  const std::uintptr_t last = (address + bytes) / huge_page * huge_page;
  if (first >= last || !are_allowed()) return;
  madvise(reinterpret_cast<void*>(first), last - first, advice_to_collapse);
}

}  // namespace bagjit::ort
