// Threads share sessions of the stored models, from C++. test/fixtures/README.md describes those.
#include <bagjit/onnx.h>
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <random>
#include <thread>

#include "bagjit/model.hpp"
#include "support/folder.hpp"

namespace bagjit::test {
namespace {

constexpr std::int64_t rows = 32, width = 16, length = 6;
constexpr int threads = 4;

// Sums of these are exact.
float stored(std::int64_t row, std::int64_t column) { return static_cast<float>(row * 4 - column); }

Ort::Session open(const Ort::Env& env, const std::string& name) {
  const std::string path = BAGJIT_TEST_FIXTURES "/onnx/" + name;
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary("libbagjit_onnx.so");
  options.SetIntraOpNumThreads(3);
  options.AddConfigEntry("session.intra_op.allow_spinning", "0");
  // ThreadSanitizer does not see the lock under which the arena passes memory between threads.
  options.DisableCpuMemArena();
  return {env, path.c_str(), options};
}

// Both models take `ids`, of the shape [bags, length].
std::vector<float> run(Ort::Session& session, std::vector<std::int64_t>& ids) {
  const std::array<std::int64_t, 2> shape{std::ssize(ids) / length, length};
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  const auto input = Ort::Value::CreateTensor(memory, ids.data(), ids.size(), shape.data(), 2);
  const char* const input_name = "ids";
  const char* const output_name = "pooled";
  const auto outputs = session.Run({}, &input_name, &input, 1, &output_name, 1);
  const auto* const values = outputs[0].GetTensorData<float>();
  return {values, values + outputs[0].GetTensorTypeAndShapeInfo().GetElementCount()};
}

// Every third request is large enough for the session's own threads.
std::vector<std::int64_t> draw(std::mt19937& random, int round, std::int64_t least) {
  std::vector<std::int64_t> ids((round % 3 == 0 ? 1500 : random() % 5) * length);
  for (std::int64_t& id : ids) id = least + random() % (rows - least);
  return ids;
}

template <class Work>
std::vector<std::jthread> start(Work work) {
  std::vector<std::jthread> all;
  for (int i = 0; i < threads; ++i) all.emplace_back([=] { work(std::mt19937(i)); });
  return all;
}

void check_held(std::span<const std::int64_t> bag, const float* output) {
  for (std::int64_t column = 0; column < width; ++column) {
    float sum = 0, most = -1000;
    for (const std::int64_t id : bag) {
      const float value = stored((id + rows) % rows, column);
      sum += value;
      if (id != 0) most = std::max(most, value);
    }
    require(output[column] == sum && output[width + column] == most &&
                output[2 * width + column] == stored((bag[1] + rows) % rows, column),
            "a held table gave a wrong value in column ", column);
  }
}

void held_tables(const Ort::Env& env) {
  Ort::Session session = open(env, "lookup_v1.onnx");
  start([&](std::mt19937 random) {
    for (int round = 0; round < 9; ++round) {
      std::vector<std::int64_t> ids = draw(random, round, round % 2 == 0 ? 0 : -rows);
      const std::vector<float> output = run(session, ids);
      require(output.size() * length == ids.size() * 3 * width, "the output has the wrong size");
      for (std::size_t bag = 0; bag < ids.size() / length; ++bag)
        check_held(std::span(ids).subspan(bag * length, length), &output[bag * 3 * width]);
      if (ids.empty()) continue;
      ids.back() = rows;
      std::string message;
      try {
        run(session, ids);
      } catch (const Ort::Exception& error) {
        message = error.what();
      }
      require(message.find("'three_features'") != std::string::npos &&
                  message.find("the index 32") != std::string::npos,
              "a bad index gave the message: ", message);
    }
  });
}

// Each version adds 1 to every value. Returns the one version that the whole output shows.
float version_in(const std::vector<std::int64_t>& ids, const std::vector<float>& output) {
  const auto added = [&](std::size_t i) {
    float sum = 0;
    for (const std::int64_t id : std::span(ids).subspan(i / width * length, length))
      sum += stored(id, static_cast<std::int64_t>(i % width));
    return (output[i] - sum) / length;
  };
  for (std::size_t i = 0; i < output.size(); ++i)
    require(added(i) == added(0), "a run saw two versions");
  return added(0);
}

void live_tables(const Ort::Env& env) {
  const Folder folder;
  std::filesystem::current_path(folder / "");
  std::vector<float> table(rows * width);
  for (std::int64_t i = 0; i < rows * width; ++i) table[i] = stored(i / width, i % width);
  const Model model{{{"items", Matrix(table.data(), rows, width)}}};
  ModelExporter exporter;
  exporter.save("tables.safetensors", model, {.threads = 1});

  Ort::Session session = open(env, "model_lookup_v1.onnx");
  constexpr int versions = 8;
  std::atomic<int> published = 0, runs = 0;
  const auto readers = start([&](std::mt19937 random) {
    for (int round = 0, least = 0; least != versions; ++round, ++runs) {
      std::vector<std::int64_t> ids = draw(random, round, 0);
      ids.resize(std::max<std::size_t>(ids.size(), length));
      least = published;
      const float seen = version_in(ids, run(session, ids));
      require(seen >= static_cast<float>(least) && seen <= versions, "a run saw version ", seen);
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  });
  for (; published != versions; ++published) {
    for (const int goal = runs + 2; runs < goal;) std::this_thread::yield();
    for (float& value : table) ++value;
    const std::string delta = "delta-" + std::to_string(published) + ".safetensors";
    exporter.save_delta(delta, model, {.threads = 1});
    const char* const refusal = bagjit_onnx_update("tables.safetensors", delta.c_str());
    require(refusal == nullptr, refusal != nullptr ? refusal : "");
  }

  Ort::Session later = open(env, "model_lookup_v1.onnx");
  std::vector<std::int64_t> ids(length, 1);
  require(version_in(ids, run(later, ids)) == versions, "a later session missed the updates");
}

}  // namespace
}  // namespace bagjit::test

int main() {
  const Ort::Env env(ORT_LOGGING_LEVEL_FATAL);
  bagjit::test::held_tables(env);
  bagjit::test::live_tables(env);
}
