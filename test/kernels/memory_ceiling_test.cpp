// The limits of machines and containers, from made-up copies of their files.
#include "model/memory_ceiling.hpp"

#include <gtest/gtest.h>

#include "support/folder.hpp"

namespace bagjit::test {
namespace {

TEST(MemoryCeiling, IsTheLeastOfTheMachineAndEveryGroupAboveTheProcess) {
  const Folder root;
  const auto after = [&](const std::string& name, const std::string& text) {
    std::filesystem::create_directories(std::filesystem::path(root / name).parent_path());
    root.write(name, text);
    return memory_ceiling(root / "");
  };
  EXPECT_GT(memory_ceiling(root / ""), std::int64_t{1} << 50);
  EXPECT_EQ(after("proc/meminfo", "MemTotal: 90 kB\nMemFree: 1 kB\nSwapTotal: 10 kB\n"), 102'400);
  after("proc/self/cgroup", "0::/pods/one\n");
  EXPECT_EQ(after("sys/fs/cgroup/pods/one/memory.max", "max\n"), 102'400);
  EXPECT_EQ(after("sys/fs/cgroup/pods/memory.max", "50000\n"), 60'240);
  EXPECT_EQ(after("sys/fs/cgroup/pods/one/memory.swap.max", "0\n"), 50'000);

  // The first version, in a container that sees its own group as the root.
  after("proc/self/cgroup", "5:cpu:/\n4:memory:/docker/abc\n");
  EXPECT_EQ(after("sys/fs/cgroup/memory/memory.limit_in_bytes", "30000\n"), 40'240);
  EXPECT_EQ(after("sys/fs/cgroup/memory/memory.memsw.limit_in_bytes", "35000\n"), 35'000);
}

}  // namespace
}  // namespace bagjit::test
