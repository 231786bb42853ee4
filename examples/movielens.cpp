// Trains a matrix-factorization recommender in fp32 and in bf16, quantizes it, and prints each
// version's size and held-out RMSE.
//
//   movielens ratings.csv
//
// MovieLens: F. M. Harper and J. A. Konstan, "The MovieLens Datasets: History and Context",
// ACM TiiS 5(4), 2015. It is published by GroupLens.
#include <algorithm>
#include <array>
#include <bagjit/bagjit.hpp>
#include <cmath>
#include <cstdio>
#include <random>
#include <span>
#include <stdexcept>
#include <vector>

#include "ratings.hpp"

namespace {

using bagjit::Format;
using bagjit::Rounding;

constexpr std::int64_t width = 32;  // a row is a bias and 31 factors
constexpr std::size_t batch_size = 256;
constexpr int epochs = 40;
constexpr bagjit::Optimizer sgd{.rule = bagjit::Rule::sgd, .lr = 0.01, .weight_decay = 0.1};

struct Table {
  Table(Format format, std::int64_t rows)
      : memory(rows * bagjit::row_bytes(format, width)),
        matrix(memory.data(), format, rows, width) {}

  // From fp32 to any format.
  [[nodiscard]] Table stored_as(Format format) const {
    Table copy(format, matrix.rows);
    if (format == Format::fp32 || format == Format::bf16 || format == Format::fp16) {
      bagjit::convert({memory.data(), matrix.format, matrix.rows * width},
                      {copy.memory.data(), format, matrix.rows * width});
    } else {
      bagjit::quantize(matrix, copy.matrix);
    }
    return copy;
  }

  bagjit::TableMemory memory;
  bagjit::MutableMatrix matrix;
};

struct Model {
  [[nodiscard]] Model stored_as(Format format) const {
    return {users.stored_as(format), films.stored_as(format), mean};
  }

  Table users;
  Table films;
  float mean;
};

// A batch's user and film rows, which one call fetches side by side from both tables.
class Batch {
 public:
  Batch(const Model& model, std::span<const Rating> ratings)
      : ratings_(ratings), mean_(model.mean), rows_(ratings.size() * 2 * width) {
    for (const Rating& rating : ratings) indices_.push_back(rating.user);
    for (const Rating& rating : ratings) indices_.push_back(rating.film);
    const std::array<bagjit::Table, 2> tables{model.users.matrix, model.films.matrix};
    bagjit::forward(tables, lookups(), {rows_.data(), std::ssize(ratings), 2 * width});
  }

  [[nodiscard]] bagjit::Lookups lookups() const {
    static constexpr std::array<bagjit::Feature, 2> features{{{.table = 0}, {.table = 1}}};
    return {.indices = indices_,
            .bags = bagjit::Bags::fixed(std::ssize(indices_), 1),
            .features = features};
  }

  // The prediction less the rating.
  [[nodiscard]] float error(std::size_t i) const {
    const float* user = &rows_[i * 2 * width];
    const float* film = user + width;
    float prediction = mean_ + user[0] + film[0];
    for (int k = 1; k < width; ++k) prediction += user[k] * film[k];
    return prediction - ratings_[i].stars;
  }

  // Of half the squared error, with respect to the fetched rows.
  [[nodiscard]] std::vector<float> gradient() const {
    std::vector<float> gradient(rows_.size());
    for (std::size_t i = 0; i < ratings_.size(); ++i) {
      const std::size_t user = i * 2 * width;
      const std::size_t film = user + width;
      const float residual = gradient[user] = gradient[film] = error(i);
      for (int k = 1; k < width; ++k) {
        gradient[user + k] = residual * rows_[film + k];
        gradient[film + k] = residual * rows_[user + k];
      }
    }
    return gradient;
  }

 private:
  std::span<const Rating> ratings_;
  float mean_;
  std::vector<std::int32_t> indices_;
  std::vector<float> rows_;
};

template <class Visit>
void for_each_batch(const Model& model, std::span<const Rating> ratings, Visit visit) {
  for (std::size_t start = 0; start < ratings.size(); start += batch_size) {
    const auto part = ratings.subspan(start, std::min(batch_size, ratings.size() - start));
    visit(Batch(model, part), std::ssize(part));
  }
}

// std::shuffle differs between standard libraries, and the results should not.
void shuffle(std::span<Rating> ratings, std::mt19937& random) {
  for (std::size_t i = ratings.size(); i > 1; --i) std::swap(ratings[i - 1], ratings[random() % i]);
}

Table random_table(std::int64_t rows, std::mt19937& random) {
  Table table(Format::fp32, rows);
  for (float& value : std::span(static_cast<float*>(table.memory.data()), rows * width)) {
    value = (static_cast<float>(random()) * 0x1p-32F - 0.5F) * 0.1F;
  }
  return table;
}

Model train(Model model, std::vector<Rating> ratings, Rounding rounding) {
  std::array<std::int64_t, 2> steps{};
  const std::array<bagjit::TrainedTable, 2> tables{
      {{.weight = model.users.matrix, .steps = &steps[0]},
       {.weight = model.films.matrix, .steps = &steps[1]}}};
  bagjit::Optimizer optimizer = sgd;
  optimizer.rounding = rounding;
  std::mt19937 random(2);
  for (int epoch = 0; epoch < epochs; ++epoch) {
    shuffle(ratings, random);
    for_each_batch(model, ratings, [&](const Batch& batch, std::int64_t size) {
      const std::vector<float> gradient = batch.gradient();
      const bagjit::Batch step{.lookups = batch.lookups(),
                               .grad_output = {gradient.data(), size, 2 * width}};
      bagjit::train_step(tables, {&step, 1}, optimizer);
    });
  }
  return model;
}

void report(const char* label, const Model& model, std::span<const Rating> held_out) {
  double squares = 0;
  for_each_batch(model, held_out, [&](const Batch& batch, std::int64_t size) {
    for (std::int64_t i = 0; i < size; ++i) squares += std::pow(batch.error(i), 2);
  });
  const Format format = model.users.matrix.format;
  const std::int64_t rows = model.users.matrix.rows + model.films.matrix.rows;
  std::printf("%-20s %-9s %11ld %8.4f\n", label, bagjit::name(format),
              rows * bagjit::row_bytes(format, width),
              std::sqrt(squares / static_cast<double>(held_out.size())));
}

void run(Ratings ratings) {
  if (ratings.all.size() < 10) throw std::runtime_error("at least 10 ratings are needed");
  std::mt19937 random(1);
  shuffle(ratings.all, random);
  const auto held_out = std::span(ratings.all).first(ratings.all.size() / 10);
  const std::vector training(ratings.all.begin() + std::ssize(held_out), ratings.all.end());
  double stars = 0;
  for (const Rating& rating : training) stars += rating.stars;
  const Model start{random_table(ratings.users, random), random_table(ratings.films, random),
                    static_cast<float>(stars / static_cast<double>(training.size()))};

  std::printf("%zu ratings of %d films by %d users; %zu held out\n\n", ratings.all.size(),
              ratings.films, ratings.users, held_out.size());
  std::printf("%-20s %-9s %11s %8s\n", "training", "format", "bytes", "RMSE");
  report("none", start, held_out);
  const Model fp32 = train(start.stored_as(Format::fp32), training, Rounding::nearest);
  report("fp32", fp32, held_out);
  report("bf16, stochastic", train(start.stored_as(Format::bf16), training, Rounding::stochastic),
         held_out);
  report("bf16, nearest", train(start.stored_as(Format::bf16), training, Rounding::nearest),
         held_out);
  for (const Format format : {Format::bf16, Format::fp16, Format::int8, Format::int4, Format::int2,
                              Format::int8_tbe, Format::int4_tbe, Format::int2_tbe}) {
    report("fp32, then stored", fp32.stored_as(format), held_out);
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::fputs("usage: movielens ratings.csv\n", stderr);
    return 2;
  }
  try {
    run(read_ratings(argv[1]));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "movielens: %s\n", error.what());
    return 1;
  }
}
