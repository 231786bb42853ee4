// What a save must leave alone: the files of its chain, their users, and the rest of the folder.
#include <fcntl.h>
#include <grp.h>
#include <linux/posix_acl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#include <csignal>

#include "models.hpp"
#include "refused_calls.hpp"
#include "support/fresh_process.hpp"

namespace bagjit::test {
namespace {

class Saving : public ModelFiles {
 protected:
  void save(const std::string& name = "model") { save_model(folder / name, model, one_thread); }
  void train() {
    for (float& value : table.floats().first(example_width)) value += 1;
  }

  // Runs a save in a child, whose first write raises the signal that `handler` takes.
  pid_t start_doomed_save(const std::string& name, void (*handler)(int)) {
    const pid_t child = fork();
    if (child != 0) return child;
    const rlimit limit{10, 10};
    setrlimit(RLIMIT_FSIZE, &limit);
    std::signal(SIGXFSZ, handler);
    run_and_exit([&] { save(name); });
  }
  void kill_a_save(const std::string& name) {
    waitpid(start_doomed_save(name, [](int) { raise(SIGKILL); }), nullptr, 0);
  }

  Array table = powers_of_two();
  Model model = model_of(table);
};

TEST_F(Saving, NoFileOfTheChainIsReplacedUnderAnyName) {
  ModelExporter exporter;
  exporter.save(folder / "base", model);
  for (const char* name : {"first", "second"}) {
    train();
    exporter.save_delta(folder / name, model);
  }
  train();
  std::filesystem::create_symlink("first", folder / "link");
  for (const char* name : {"base", "./base", "first", "second", "link"}) {
    check_refused(ErrorCode::invalid_argument, {name, "another name"},
                  [&] { exporter.save_delta(folder / name, model); });
  }
  check_refused(ErrorCode::invalid_argument, {"holds a delta"}, [&] { save("first"); });
  check_refused(ErrorCode::invalid_argument, {"holds a delta"},
                [&] { exporter.save(folder / "second", model); });
  EXPECT_EQ(exporter.save_delta(folder / "third", model), 1);
  PreparedModel served(folder / "base");
  for (const char* name : {"first", "second", "third"}) served.update(folder / name);
  EXPECT_EQ(sum_of_all_five(served), 34);

  // A new chain takes the names of the old one.
  exporter.save(folder / "base", model);
  train();
  exporter.save_delta(folder / "first", model);
  served.update(folder / "first");
  EXPECT_EQ(sum_of_all_five(served), 35);
}

TEST_F(Saving, TheLastDeltaMayBeAskedForAgain) {
  ModelExporter exporter;
  exporter.save(folder / "base", model);
  train();
  for (int i = 0; i < 2; ++i) EXPECT_EQ(exporter.save_delta(folder / "delta", model), 1);
  EXPECT_EQ(exporter.save_delta(folder / "empty", model), 0);
  PreparedModel served(folder / "base");
  for (const char* name : {"delta", "empty"}) served.update(folder / name);
  EXPECT_EQ(std::pair(served.version(), sum_of_all_five(served)),
            std::pair(exporter.version(), 32.0));
}

TEST_F(Saving, ARowThatIsNotFiniteIsRefusedByItsNumberInEveryFormat) {
  Random random(1);
  const Array floats = uniform_rows(Format::fp32, Values(3000, 1), 32);  // several pieces
  for (const Format format : every_format()) {
    SCOPED_TRACE(name(format));
    const Model converted{{{"t", floats.matrix(), format}}};
    ModelExporter exporter;
    exporter.save(folder / "base", converted, one_thread);
    const auto check = [&](float value, const char* cause) {
      const std::int64_t row = random.between(0, 2999);
      float& changed = floats.floats()[row * 32 + random.between(0, 31)];
      changed = value;
      const std::vector<std::string> phrases{text("table \"t\", row ", row, ":"), cause};
      check_refused(ErrorCode::unrepresentable, phrases,
                    [&] { save_model(folder / "model", converted, one_thread); });
      check_refused(ErrorCode::unrepresentable, phrases,
                    [&] { exporter.save_delta(folder / "delta", converted, one_thread); });
      changed = 1;
    };
    for (const float value : {NAN, INFINITY, -INFINITY}) check(value, "NaN or an infinity");
    if (format == Format::fp16 || format == Format::int4) check(-7e4, "too large");
    if (format == Format::bf16) check(std::numeric_limits<float>::max(), "too large");
    EXPECT_EQ(folder.count_files(), 1);
  }
}

TEST_F(Saving, SoIsOneThatIsPackedAlready) {
  for (const Format format : every_format()) {
    if (format == Format::fp8_tbe) continue;  // all of its codes are numbers
    const std::int64_t size = row_bytes(format, 8);
    std::string rows(5 * size, 0);
    rows.replace(3 * size, size, size, '\xff');
    check_refused(ErrorCode::unrepresentable, {"row 3"}, [&] {
      save_model(folder / "model", {{{"t", Matrix(rows.data(), format, 5, 8)}}});
    });
  }
}

TEST_F(Saving, KilledSavesLeaveOnePartialFileAndTheNextRemovesOnlyThat) {
  const std::array kept{"bagjit-partial-notes", "bagjit-partial-20261228"};
  for (const char* name : kept) folder.write(name, "the user's");
  for (int i = 0; i < 10; ++i) kill_a_save(text("model-", i));
  EXPECT_EQ(folder.count_files(), 3);
  save();
  EXPECT_EQ(folder.count_files(), 3);
  for (const char* name : kept) EXPECT_EQ(folder.read(name), "the user's");
}

TEST_F(Saving, AnotherHostsPartialFileIsRemovedOnlyOnceItLiesStill) {
  const std::string partial = folder.write("bagjit-partial-" + std::string(32, 'a'), "");
  save();
  ASSERT_TRUE(std::filesystem::exists(partial));
  std::filesystem::last_write_time(
      partial, std::filesystem::last_write_time(partial) - std::chrono::hours(2));
  save();
  EXPECT_FALSE(std::filesystem::exists(partial));
}

// A stopped saver holds its lock, just as the child of a killed one does.
TEST_F(Saving, NeitherWaitsForALockedPartialFileNorRemovesIt) {
  const pid_t saver = start_doomed_save("model", [](int) { raise(SIGSTOP); });
  waitpid(saver, nullptr, WUNTRACED);
  EXPECT_NO_THROW(check_forked([&] { save(); }, [] {}));
  EXPECT_EQ(folder.count_files(), 2);
  kill(saver, SIGKILL);
  waitpid(saver, nullptr, 0);
  save();
  EXPECT_EQ(folder.count_files(), 1);
}

TEST_F(Saving, NeedsNoCallThatSomeFileSystemsRefuse) {
  const auto save_twice = [&] {
    for (const auto call : {SYS_fchmod, SYS_fchown, SYS_getxattr, SYS_fgetxattr, SYS_flock})
      refuse_call(call, ENOTSUP);
    umask(022);
    for (int i = 0; i < 2; ++i) save();
    chmod((folder / "model").c_str(), 0660);
    check_refused(ErrorCode::file_system, {"cannot keep its mode"}, [&] { save(); });
  };
  check_forked(save_twice, [] {});
  EXPECT_EQ(folder.count_files(), 1);
}

class SavingAmongUsers : public Saving {
 protected:
  static constexpr unsigned trainer = 4241, team = 4242, server = 4243;
  static constexpr const char* access_acl = "system.posix_acl_access";

  void SetUp() override {
    save();
    if (chown(path.c_str(), trainer, team) != 0) GTEST_SKIP() << "it takes root to make users";
    chmod((folder / ".").c_str(), 01777);
  }

  // The server may read, and the group may not.
  static bool set_acl(const std::string& file, const char* attribute) {
    constexpr std::uint32_t nobody = ACL_UNDEFINED_ID;
    const std::array<std::uint32_t, 11> acl{
        2,      ACL_USER_OBJ | 6 << 16, nobody, ACL_USER | 4 << 16, server, ACL_GROUP_OBJ,
        nobody, ACL_MASK | 4 << 16,     nobody, ACL_OTHER,          nobody};
    return setxattr(file.c_str(), attribute, acl.data(), sizeof acl, 0) == 0;
  }

  [[nodiscard]] std::tuple<uid_t, gid_t, mode_t, std::string> users() const {
    struct stat status {};
    stat(path.c_str(), &status);
    std::string acl(256, 0);
    acl.resize(std::max<ssize_t>(getxattr(path.c_str(), access_acl, acl.data(), acl.size()), 0));
    return {status.st_uid, status.st_gid, status.st_mode, acl};
  }

  static void as(unsigned user, std::vector<gid_t> groups, const std::function<void()>& body) {
    const auto become = [&] {
      require(
          setgroups(groups.size(), groups.data()) == 0 && setgid(user) == 0 && setuid(user) == 0,
          "cannot change the user");
      body();
    };
    check_forked(become, [] {});
  }

  std::string path = folder / "model";
};

TEST_F(SavingAmongUsers, TheOwnerGroupModeAndAclStay) {
  chmod(path.c_str(), 0640);
  for (const char* acl : {"", "system.posix_acl_default", access_acl}) {
    if (*acl != 0 && !set_acl(acl == access_acl ? path : folder / ".", acl))
      GTEST_SKIP() << "this file system has no ACLs";
    const auto before = users();
    save();
    EXPECT_EQ(users(), before) << acl;
    as(trainer, {team}, [&] { save(); });
    EXPECT_EQ(users(), before) << acl;
  }
  as(server, {}, [&] { ModelFile{path}; });
  as(server + 1, {team},
     [&] { check_refused(ErrorCode::file_system, {"denied"}, [&] { ModelFile{path}; }); });
}

TEST_F(SavingAmongUsers, AnObstacleIsNamed) {
  const auto check = [&](mode_t mode, unsigned user, std::vector<gid_t> groups, const char* cause) {
    chmod(path.c_str(), mode);
    const auto before = users();
    as(user, std::move(groups),
       [&] { check_refused(ErrorCode::file_system, {cause}, [&] { save(); }); });
    EXPECT_EQ(users(), before);
    EXPECT_EQ(folder.count_files(), 1);
  };
  check(0640, trainer, {}, "cannot keep its group");
  check(0660, server, {team}, "cannot keep its owner");
  check(0444, trainer, {team}, "read-only");
  check(0664, server, {team}, "cannot rename");  // the folder is sticky
  chmod((folder / ".").c_str(), 0755);
  check(0644, trainer, {team}, "cannot create a file in its folder");
}

TEST_F(SavingAmongUsers, AnotherUsersPartialFileIsInNobodysWay) {
  kill_a_save("new");
  as(trainer, {}, [&] { save("new"); });
  EXPECT_EQ(sum_of_all_five(PreparedModel(folder / "new")), 31);
}

}  // namespace
}  // namespace bagjit::test
