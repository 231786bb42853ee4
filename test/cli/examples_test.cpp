// The programs in examples/.
#include <random>
#include <sstream>
#include <utility>

#include "bagjit/model.hpp"
#include "harness.hpp"

namespace bagjit::cli_test {
namespace {

using Examples = ProgramTest;
using Cases = std::vector<std::pair<std::string, std::string>>;

const std::string header = "userId,movieId,rating,timestamp\n";

// Two kinds of user and two kinds of film, so that biases alone explain nothing.
std::string generated_ratings(int count) {
  std::mt19937 random(1);
  std::ostringstream rows;
  for (int i = 0; i < count; ++i) {
    const auto user = random() % 40;
    const auto film = random() % 50;
    const double stars = (user % 2 == film % 2 ? 4 : 1.5) + 0.5 * static_cast<double>(random() % 3);
    rows << user + 1 << ',' << film * 1009 << ',' << stars << ",1260759144\n";
  }
  return rows.str();
}

std::string replaced(std::string text, const std::string& from, const std::string& to) {
  for (auto at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size())) {
    text.replace(at, from.size(), to);
  }
  return text;
}

// The bytes and the RMSE on the report's line that starts so.
std::pair<int, double> figures(const std::string& report, const std::string& start) {
  std::pair<int, double> found;
  std::istringstream(report.substr(report.find('\n' + start)).substr(31)) >> found.first >>
      found.second;
  return found;
}

TEST_F(Examples, QuickstartPrintsItsSums) { EXPECT_EQ(succeed("quickstart"), "11 14, 5 6\n"); }

TEST_F(Examples, ServingChecksItsAnswersAndReportsLatency) {
  const std::string report = succeed("serving 8 0.2");
  for (const char* part : {"8 threads", "all checked", "requests/s", "p99"}) {
    EXPECT_NE(report.find(part), std::string::npos) << report;
  }
  expect_refusal("serving eight", "usage");
}

TEST_F(Examples, ModelServerTakesRowsAndLayersTogether) {
  std::vector<float> rows(8 * 16, 1);
  std::vector<float> layers(66 * 32 + 1);  // with zeros in all but the last bias
  const Matrix table(rows.data(), 8, 16);
  Model model{{{"user", table}, {"history", table}, {"film", table}}};
  model.attachments["mlp"] = {reinterpret_cast<char*>(layers.data()), 4 * layers.size()};
  ModelExporter exporter;
  exporter.save(path("base"), model);
  rows[0] = 3;
  layers.back() = 0.5;
  exporter.save_delta(path("delta"), model);
  model.attachments["mlp"] = "other layers";
  exporter.save_delta(path("refused"), model);
  write("commands",
        "rank 1 / 2 3 / 0 4\nupdate delta\nupdate delta\nupdate refused\nrank 1 / / 0 4\n"
        "rank 8 / / 0\nrank x\n");
  std::istringstream answers(succeed("model_server base <commands"));
  for (const char* part : {" 0 16 16", "version", "applied already", "other layers", " 0 18.5 16.5",
                           "= 8", "integer"}) {
    std::string line;
    std::getline(answers, line);
    EXPECT_NE(line.find(part), std::string::npos) << line;
  }
  expect_refusal("model_server delta", "it is a delta");
}

TEST_F(Examples, MovieLensLearnsInEveryFormat) {
  write("ratings.csv", header + generated_ratings(3000));
  const std::string report = succeed("movielens ratings.csv");
  EXPECT_TRUE(report.starts_with("3000 ratings of 50 films by 40 users")) << report;
  const double fp32 = figures(report, "fp32  ").second;
  EXPECT_GT(figures(report, "none").second, 1.2);
  EXPECT_GT(fp32, 0.35);  // the noise has a deviation of 0.41
  EXPECT_LT(fp32, 0.5);
  EXPECT_NEAR(figures(report, "bf16, stochastic").second, fp32, 0.01 * fp32);
  for (const auto& [format, row_bytes] : {std::pair{"int8 ", 40}, {"int4 ", 20}, {"int2 ", 12}}) {
    const auto [bytes, rmse] = figures(report, std::string("fp32, then stored    ") + format);
    EXPECT_EQ(bytes, 90 * row_bytes);
    EXPECT_LT(rmse, 0.7) << format;
  }
}

TEST_F(Examples, MovieLensReadsFilesAsSpreadsheetsSaveThem) {
  const std::string rows = generated_ratings(30);
  const std::string clean = header + rows;
  write("ratings.csv", clean);
  const std::string expected = succeed("movielens ratings.csv");
  for (const std::string& variant :
       {"\xef\xbb\xbf" + replaced(clean, "\n", "\r\n"), clean.substr(0, clean.size() - 1),
        replaced(replaced(clean, ",", ";"), ".", ","), replaced(clean, ",", "\t"),
        "My ratings\n\n" + replaced(clean, "\n", ",,\n,,,\n"), replaced(clean, ",", " , "),
        "\"User ID\",\"movie_id\",\"Rating\",\"When, exactly\"\n" + rows,
        "note," + replaced(clean, "\n", "\n\"a,\nb\",").substr(0, clean.size() + 30 * 7)}) {
    write("ratings.csv", variant);
    EXPECT_EQ(succeed("movielens ratings.csv"), expected) << variant;
  }
}

TEST_F(Examples, MovieLensNamesWhatIsWrongWithAFile) {
  for (const auto& [text, cause] :
       Cases{{"", "no header row"},
             {generated_ratings(30), "no header row"},
             {header, "at least 10 ratings"},
             {header + "1,2,3,4\r\n1,2,good,4\r\n", "line 3: the rating \"good\""},
             {header + "1,2,nan,4\n", "line 2: the rating \"nan\""},
             {header + "1,,3,4\n", "line 2: the movieId is missing"},
             {header + "1,2,3,5,1260759144\n", "line 2: the row has 5 fields"},
             {header + "1,2,3,\"4\n" + generated_ratings(30), "quote"},
             {std::string("\xff\xfeu\0s\0", 6), "UTF-8"}}) {
    write("ratings.csv", text);
    expect_refusal("movielens ratings.csv", cause);
  }
  expect_refusal("movielens missing.csv", "No such file");
}

}  // namespace
}  // namespace bagjit::cli_test
