// What becomes of the file that --output names.
#include <sys/resource.h>

#include <csignal>
#include <string>

#include "harness.hpp"

namespace bagjit::cli_test {
namespace {

namespace fs = std::filesystem;
using Output = ProgramTest;

// Its result takes 512 KiB.
const std::string forward = "bagjit-bench forward --rows 9 --bag-length 1 --repeats 1 --output ";

TEST_F(Output, AFailedWriteLeavesTheEarlierFileAndNothingElse) {
  write("out", "earlier");
  expect_refusal("ulimit -f 100; " + forward + "out", "cannot write out: File too large");
  expect_refusal("ulimit -f 100; " + forward + "new", "cannot write new: File too large");
  EXPECT_EQ(read_text(path("out")), "earlier");
  EXPECT_EQ(succeed("ls -A"), "out\nstderr\nstdout\n");
  succeed(forward + "out");
  EXPECT_TRUE(safetensors::map_file(path("out")).tensors.contains("output"));
}

TEST_F(Output, AWriterThatIsKilledLeavesTheEarlierFile) {
  write("out", "earlier");
  const Contents large{.tensors = {{"a", tensor("U8", {100'000}, std::vector<char>(100'000))}}};
  const auto die_while_saving = [&] {
    const rlimit limit{50'000, 50'000};
    setrlimit(RLIMIT_FSIZE, &limit);
    std::signal(SIGXFSZ, [](int) { std::raise(SIGKILL); });
    save("out", large);
  };
  EXPECT_EXIT(die_while_saving(), testing::KilledBySignal(SIGKILL), "");
  EXPECT_EQ(read_text(path("out")), "earlier");
}

TEST_F(Output, FollowsLinksAndKeepsPermissions) {
  succeed(
      "mkdir real && echo >real/old && chmod 640 real/old && ln -s old real/link && "
      "ln -s real/new dangling");
  succeed(forward + "real/link && umask 022 && " + forward + "dangling && cmp real/old real/new");
  EXPECT_TRUE(fs::is_symlink(path("real/link")) && fs::is_symlink(path("dangling")));
  EXPECT_EQ(succeed("stat -c %a real/old real/new"), "640\n644\n");
  expect_refusal("ln -s loop loop && " + forward + "loop", "cannot write loop");
  expect_refusal(forward + "real", "Is a directory");
}

TEST_F(Output, WritesIntoAPipe) {
  succeed(forward + "file && mkfifo pipe && { timeout 60 cat pipe >copy & " + forward +
          "pipe; wait; } && cmp file copy");
  EXPECT_TRUE(fs::is_fifo(path("pipe")));
}

}  // namespace
}  // namespace bagjit::cli_test
