// Ranks the films that a user has not rated, with the model that two_tower.py saves.
//
//   two_tower_ranker MODEL [RATED FILM]...
#include <algorithm>
#include <bagjit/bagjit.hpp>
#include <charconv>
#include <iostream>
#include <set>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

using Films = std::vector<std::int64_t>;

constexpr std::size_t shown = 10;
constexpr std::int64_t film_feature = 1;

std::int64_t film_in(const std::string& text) {
  std::int64_t film = 0;
  const char* const end = text.data() + text.size();
  if (std::from_chars(text.data(), end, film) != std::from_chars_result{end, {}})
    throw std::runtime_error("'" + text + "' must be the number of a film");
  return film;
}

// The user's tower: the first feature pools the history, and the second gets an empty bag.
std::vector<float> user_of(const bagjit::PreparedModel& model, const Films& rated) {
  std::vector<float> pooled(model.output_width());
  const std::vector<std::int64_t> lengths{std::ssize(rated), 0};
  model.run({rated, bagjit::Bags::lengths(lengths)}, {pooled.data(), 1, model.output_width()});
  pooled.resize(model.features()[0].width);
  return pooled;
}

Films best_of(const bagjit::PreparedModel& model, const std::vector<float>& user,
              const Films& candidates) {
  std::vector<float> scores(candidates.size());
  model.score(film_feature, candidates, bagjit::Bags::fixed(1, std::ssize(candidates)),
              {user.data(), 1, std::ssize(user)}, scores);

  std::vector<std::pair<float, std::int64_t>> ranked;
  ranked.reserve(scores.size());
  for (std::size_t i = 0; i < scores.size(); ++i) ranked.emplace_back(-scores[i], candidates[i]);
  const std::span first = std::span(ranked).first(std::min(shown, ranked.size()));
  std::ranges::partial_sort(ranked, ranked.begin() + std::ssize(first));
  Films best;
  for (const auto& [score, film] : first) best.push_back(film);
  return best;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 2) throw std::runtime_error("usage: two_tower_ranker MODEL [RATED FILM]...");
  const bagjit::PreparedModel model(argv[1]);
  const auto features = model.features();
  if (features.size() != 2 || features[0].name != "history" || features[1].name != "film")
    throw std::runtime_error("the model must have the features history and film");

  Films rated;
  for (const char* word : std::span(argv + 2, argv + argc)) rated.push_back(film_in(word));
  const std::set<std::int64_t> seen(rated.begin(), rated.end());
  Films candidates;
  for (std::int64_t film = 0; film < features[film_feature].rows; ++film) {
    if (!seen.contains(film)) candidates.push_back(film);
  }
  for (const std::int64_t film : best_of(model, user_of(model, rated), candidates))
    std::cout << film << ' ';
  std::cout << '\n';
} catch (const std::exception& error) {
  std::cerr << "two_tower_ranker: " << error.what() << '\n';
  return 1;
}
