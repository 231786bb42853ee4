// Serves the ratings model of live_updates.py on several threads, and takes new versions meanwhile.
//
//   model_server MODEL
//
// Each line of its input is `score USER FILM` or `update FILE`, and gets one line back.
#include <atomic>
#include <bagjit/bagjit.hpp>
#include <iomanip>
#include <iostream>
#include <numeric>
#include <thread>
#include <vector>

namespace {

// The dot product of the two features, which lie side by side in the output.
float score(const bagjit::PreparedModel& model, std::int64_t user, std::int64_t film) {
  const std::vector<std::int64_t> indices{user, film};
  std::vector<float> pooled(model.output_width());
  model.run({indices, bagjit::Bags::fixed(2, 1)}, {pooled.data(), 1, model.output_width()});
  const auto middle = pooled.begin() + model.features()[1].first;
  return std::inner_product(pooled.begin(), middle, middle, 0.0F);
}

void answer_commands(bagjit::PreparedModel& model, const std::atomic<std::int64_t>& served) {
  for (std::string command, path; std::cin >> command; std::cout << std::endl) {
    try {
      if (std::int64_t user = 0, film = 0; command == "score" && std::cin >> user >> film) {
        std::cout << std::setprecision(9) << score(model, user, film);
      } else if (command == "update" && std::getline(std::cin >> std::ws, path)) {
        model.update(path);  // the other threads go on meanwhile
        std::cout << "version " << std::hex << model.version() << std::dec << ", after " << served
                  << " requests";
      } else {
        std::cout << "error: give `score USER FILM` or `update FILE`";
      }
    } catch (const bagjit::Error& error) {
      std::cout << "error: " << error.what();
    }
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::runtime_error("usage: model_server MODEL");
  bagjit::PreparedModel model(argv[1]);
  const auto features = model.features();
  if (features.size() != 2 || features[0].width != features[1].width)
    throw std::runtime_error("the model must have two features of one width");
  score(model, 0, 0);  // here an error can be reported

  // These stand in for a server's traffic.
  std::atomic<std::int64_t> served = 0;
  std::vector<std::jthread> clients(3);
  for (std::jthread& client : clients) {
    client = std::jthread([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); ++served) {
        score(model, 0, 0);
        std::this_thread::sleep_for(std::chrono::microseconds(100));
      }
    });
  }
  answer_commands(model, served);
} catch (const std::exception& error) {
  std::cerr << "model_server: " << error.what() << '\n';
  return 1;
}
