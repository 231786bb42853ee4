// Serves the ranker of live_updates.py on several threads, and takes new versions meanwhile.
//
//   model_server MODEL
//
// Each line of its input gets one line back:
//
//   rank USER / LIKED_FILM... / CANDIDATE...
//   update FILE
#include <algorithm>
#include <array>
#include <bagjit/bagjit.hpp>
#include <cmath>
#include <cstring>
#include <iomanip>
#include <iostream>
#include <numeric>
#include <sstream>
#include <thread>
#include <vector>

namespace {

constexpr std::size_t width = 16;          // of the user, the history and the film
constexpr std::size_t inputs = 4 * width;  // those three, and the product of user and film
constexpr std::size_t hidden = 32;
using Ids = std::vector<std::int64_t>;

// The attachment "mlp" holds these, as PyTorch lists them. It might as well be an ONNX file.
struct Layers {
  std::array<std::array<float, inputs>, hidden> first_weight;
  std::array<float, hidden> first_bias, last_weight;
  float last_bias;

  [[nodiscard]] float score(const float* pooled) const {
    std::array<float, inputs> input{};
    std::copy_n(pooled, 3 * width, input.begin());
    for (std::size_t i = 0; i < width; ++i) input[3 * width + i] = input[i] * input[2 * width + i];
    float sum = std::accumulate(input.begin() + 3 * width, input.end(), last_bias);
    for (std::size_t unit = 0; unit < hidden; ++unit) {
      const float value = std::inner_product(input.begin(), input.end(), first_weight[unit].begin(),
                                             first_bias[unit]);
      sum += std::max(value, 0.0F) * last_weight[unit];
    }
    return sum;
  }
};

// Runs before a version goes live. If it throws, the earlier version stays.
std::shared_ptr<void> build_layers(const bagjit::NewVersion& next) {
  const auto found = next.attachments.find("mlp");
  if (found == next.attachments.end() || found->second.size() != sizeof(Layers))
    throw std::runtime_error("the attachment mlp is missing, or is for other layers");
  auto layers = std::make_shared<Layers>();
  std::memcpy(layers.get(), found->second.data(), sizeof(Layers));
  if (const std::array<float, 3 * width> zeros{}; !std::isfinite(layers->score(zeros.data())))
    throw std::runtime_error("the layers of the attachment mlp give no finite score");
  return layers;
}

std::string rank(const bagjit::PreparedModel& model, const Ids& user, const Ids& liked,
                 const Ids& candidates) {
  const std::int64_t count = std::ssize(candidates);
  const std::array<bagjit::FeatureInput, 3> features{{
      {.indices = user, .bags = bagjit::Bags::fixed(1, std::ssize(user)), .shared = true},
      {.indices = liked, .bags = bagjit::Bags::fixed(1, std::ssize(liked)), .shared = true},
      {.indices = candidates, .bags = bagjit::Bags::fixed(count, 1)},
  }};
  std::vector<float> pooled(candidates.size() * 3 * width);
  const auto report = model.run({.by_feature = features}, {pooled.data(), count, 3 * width});

  // These layers belong to the rows that answered, whatever has been updated since.
  const auto& layers = *static_cast<const Layers*>(report.object.get());
  std::ostringstream answer;
  answer << report.version << ' ' << report.unknown << std::setprecision(9);
  for (std::size_t at = 0; at < pooled.size(); at += 3 * width)
    answer << ' ' << layers.score(&pooled[at]);
  return answer.str();
}

Ids ids_up_to_a_slash(std::istream& line) {
  std::string text;
  std::getline(line, text, '/');
  std::istringstream words(text);
  Ids ids;
  for (std::int64_t id = 0; !(words >> std::ws).eof(); ids.push_back(id))
    if (!(words >> id)) throw std::runtime_error("an id must be an integer of 64 bits");
  return ids;
}

std::string answer(bagjit::PreparedModel& model, std::istringstream line) try {
  std::string command, path;
  if (line >> command && command == "rank") {
    const Ids user = ids_up_to_a_slash(line), liked = ids_up_to_a_slash(line);
    return rank(model, user, liked, ids_up_to_a_slash(line));
  }
  if (command != "update" || !std::getline(line >> std::ws, path))
    throw std::runtime_error("give `rank USER / LIKED_FILM... / CANDIDATE...` or `update FILE`");
  model.update(path);  // the other threads go on meanwhile
  return "version " + std::to_string(model.version());
} catch (const std::exception& error) {
  return std::string("error: ") + error.what();
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::runtime_error("usage: model_server MODEL");
  bagjit::PreparedModel model(argv[1], {}, {.build = build_layers});
  rank(model, {0}, {}, {0});  // here an error can be reported

  // These stand in for a server's traffic.
  std::vector<std::jthread> clients(3);
  for (std::jthread& client : clients) {
    client = std::jthread([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        rank(model, {0}, {1, 2}, {3, 4, 5});
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
    });
  }
  for (std::string line; std::getline(std::cin, line);)
    std::cout << answer(model, std::istringstream(line)) << std::endl;
} catch (const std::exception& error) {
  std::cerr << "model_server: " << error.what() << '\n';
  return 1;
}
