// Small tables and batches of any number, and each operation on them.
#pragma once

#include <cstdint>
#include <vector>

#include "bagjit/prepared.hpp"
#include "bagjit/train.hpp"

namespace bench::growth {

struct Sizes {
  std::int64_t tables = 1;
  std::int64_t features = 1;  // of each table
  std::int64_t bags = 32;     // of each feature, with two lookups each
  std::int64_t batches = 1;
  std::int64_t calls = 1;
  bool shared_offsets = false;        // every batch reads the first one's
  bool batch_for_each_table = false;  // or else every batch has all the features
};

class Job {
 public:
  Job(const Sizes& sizes, std::uint64_t seed);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  void forward();
  void prepare_and_run();
  void backward();
  void accumulating_backward();
  void sparse_backward();
  void sample_weights_backward();
  void train_step();

 private:
  void add_table(std::int64_t table);
  void add_batch(const Sizes& sizes, std::int64_t batch);
  [[nodiscard]] bagjit::MutableMatrix output();

  std::int64_t bags_;     // of one batch
  std::int64_t lookups_;  // of one batch
  std::vector<float> weights_, state_, gradients_, grad_outputs_, output_, grad_sample_weights_;
  std::vector<std::int64_t> indices_, offsets_, steps_, distinct_rows_;
  std::vector<bagjit::Feature> features_;
  std::vector<bagjit::Table> tables_;
  std::vector<bagjit::Matrix> matrices_;
  std::vector<bagjit::MutableMatrix> dense_;
  std::vector<bagjit::SparseGradient> sparse_;
  std::vector<bagjit::TrainedTable> trained_;
  std::vector<bagjit::Batch> batches_;
};

}  // namespace bench::growth
