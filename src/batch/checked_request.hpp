// A forward request whose arrays have passed every check that does not read them.
#pragma once

#include <utility>

#include "batch/pipeline.hpp"
#include "batch/signature.hpp"

namespace bagjit {

class CheckedRequest {
 public:
  // Calls visit(Rows) on each of its arrays.
  template <class Visit>
  [[gnu::always_inline]] CheckedRequest(const ForwardPlan& plan, const Request& request,
                                        Visit visit)
      : plan_(plan), request_(request), arrays_(request.by_feature), width_(plan.output_width()) {
    if (!arrays_.empty()) require_one_layout(request, plan.features().size());
    if (arrays_.size() <= 1) {
      const auto take = [&](const auto& given) {
        const Pooling pooling = plan.features()[0].feature.pooling;
        lone_ = {given.indices, bags_of(given.indices, given.bags, pooling), given.sample_weights};
      };
      arrays_.empty() ? take(request) : take(arrays_[0]);
      arrays_ = {&lone_, 1};
    }
    const Signature& signature = plan.signature();
    const std::int64_t features = std::ssize(plan.features());
    const std::int64_t features_of_each = arrays_.size() == 1 ? features : 1;
    for (std::int64_t i = 0; const FeatureInput& arrays : arrays_) {
      check_arrays(owner(i), arrays, signature.weights_by_position ? features_of_each : 0, visit);
      require_signature(
          owner(i), arrays, signature,
          arrays_.size() == 1 ? plan.weighted() : plan.features()[i].feature.weighted);
      if (i != 0 && !varies()) require_same_batch(i, count_of(arrays.bags), batch_);
      batch_ = count_of(arrays.bags);
      rows_read_and_written_ += arrays.indices.size + batch_;
      ++i;
    }
    if (varies()) [[unlikely]] {
      check_batch_sizes();
    } else if (features_of_each != 1) {
      batch_ = batch_of({""}, batch_, features);
    }
  }
  CheckedRequest(const CheckedRequest&) = delete;

  // Whether each feature has its own batch size.
  [[nodiscard]] bool varies() const { return !request_.batch_sizes.empty(); }
  [[nodiscard]] std::int64_t output_rows() const { return varies() ? 1 : batch_; }
  [[nodiscard]] std::int64_t output_width() const { return width_; }
  [[nodiscard]] std::int64_t most_work() const {
    return rows_read_and_written_ * plan_.most_work();
  }

  // One for all features, or one for each. The kernels may be given others of the same shapes.
  [[nodiscard]] std::span<const FeatureInput> arrays() const { return arrays_; }
  void replace_arrays(std::span<const FeatureInput> arrays) { arrays_ = arrays; }

  // A feature's own sample weights if they go by position, and otherwise all of its array's.
  [[nodiscard]] Vector weights_of(const Piece& piece) const {
    const Vector& all = piece.arrays->sample_weights;
    if (!plan_.signature().weights_by_position || arrays_.size() != 1) return all;
    return positions_of(all, piece.feature - plan_.features().data(), std::ssize(plan_.features()));
  }

  // Calls visit(piece, its input) for the next `count` features. `cursor` starts empty.
  struct Cursor {
    const FeaturePlan* feature = nullptr;
    BagRange range;
  };
  template <class Visit>
  [[gnu::always_inline]] void for_features(Cursor& cursor, std::int64_t count, Visit visit) const {
    const FeaturePlan* const features = plan_.features().data();
    const FeaturePlan* feature = cursor.feature != nullptr ? cursor.feature : features;
    cursor.feature = feature + count;
    if (arrays_.size() == 1 && !varies()) {
      const FeatureInput* const arrays = arrays_.data();
      const Input input(owner(0), arrays->indices, arrays->bags);
      cursor.range = input.for_ranges(
          cursor.range, count, batch_, [&](const BagRange& range) __attribute__((always_inline)) {
            visit(Piece{feature++, arrays, range}, input);
          });
      return;
    }
    for (; feature != cursor.feature; ++feature) {
      const std::int64_t number = feature - features;
      const FeatureInput& arrays = arrays_[arrays_.size() == 1 ? 0 : number];
      const Input input(owner(number), arrays.indices, arrays.bags);
      const BagRange before = arrays_.size() == 1 ? cursor.range : BagRange{};
      const std::int64_t bags = varies() ? request_.batch_sizes[number] : batch_;
      cursor.range = input.range(before.last, before.last + bags, before.limit);
      visit(Piece{feature, &arrays, cursor.range}, input);
    }
  }

  template <class Visit>
  void for_each_feature(Visit visit) const {
    Cursor cursor;
    for_features(cursor, std::ssize(plan_.features()), visit);
  }

  // From the statuses of the kernels that ran, or'ed together. Throws at the first fault.
  [[nodiscard, gnu::noinline]] Report conclude(std::int64_t status) const {
    Report report;
    const FeatureInput* scanned = nullptr;
    for_each_feature([&](const Piece& piece, const Input& input) {
      if (std::exchange(scanned, piece.arrays) != piece.arrays) input.scan_bags();
      if (plan_.signature().weights_by_position && piece.feature->feature.weighted)
        input.scan_positions(piece.range, weights_of(piece).size);
      report.skipped +=
          input.scan_indices(piece.range, piece.feature->feature, plan_.tables().shapes(),
                             plan_.signature().skip_bad_indices);
    });
    if ((status & kernel_stopped) != 0) fail_for_changing_input();
    return report;
  }

 private:
  [[nodiscard]] Name owner(std::int64_t arrays) const {
    return request_.by_feature.empty() ? Name{""} : Name{"by_feature", arrays};
  }

  [[gnu::noinline]] void check_batch_sizes() {
    const std::span<const std::int64_t> sizes = request_.batch_sizes;
    require_batch_size_count({""}, sizes, plan_.features().size());
    for (std::int64_t i = 0; i < std::ssize(arrays_); ++i) {
      require_batch_sizes(owner(i), arrays_.size() == 1 ? sizes : sizes.subspan(i, 1),
                          count_of(arrays_[i].bags));
    }
    width_ = 0;
    for (std::size_t i = 0; i < sizes.size(); ++i)
      width_ += sizes[i] * plan_.width_of(plan_.features()[i]);
  }

  const ForwardPlan& plan_;
  const Request& request_;
  FeatureInput lone_;
  std::span<const FeatureInput> arrays_;  // one for all features, or one for each
  std::int64_t batch_ = 0;
  std::int64_t width_;
  std::int64_t rows_read_and_written_ = 0;
};

}  // namespace bagjit
