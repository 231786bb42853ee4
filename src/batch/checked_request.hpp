// A forward request whose arrays have passed every check that does not read them.
#pragma once

#include <algorithm>
#include <utility>

#include "batch/choices.hpp"
#include "batch/equal_bags.hpp"
#include "batch/pipeline.hpp"
#include "batch/signature.hpp"

namespace bagjit {

class CheckedRequest {
 public:
  // Calls visit(Rows) on each of its arrays. `output_rows` counts only where every feature has one
  // bag for all the samples.
  template <class Visit>
  [[gnu::always_inline]] CheckedRequest(const ForwardPlan& plan, const Request& request,
                                        std::int64_t output_rows, Visit visit)
      : plan_(plan), request_(request), arrays_(request.by_feature), width_(plan.output_width()) {
    if (!arrays_.empty()) require_one_layout(request, plan.features().size());
    if (arrays_.size() <= 1) {
      const auto take = [&](const auto& given, bool shared) {
        const Pooling pooling = plan.features()[0].feature.pooling;
        lone_ = {given.indices, bags_of(given.indices, given.bags, pooling), given.sample_weights,
                 shared, given.choices};
      };
      arrays_.empty() ? take(request, false) : take(arrays_[0], arrays_[0].shared);
      arrays_ = {&lone_, 1};
    }
    if (arrays_.size() > 1 && plan.unpooled()) require_bags_of_one();
    if (plan.by_position()) [[unlikely]] {
      for (std::int64_t f = 0; const FeaturePlan& feature : plan.features())
        visit(checked({"features", f++, ".position_weights"}, plan.own_weights_of(feature)));
    }
    const Signature& signature = plan.signature();
    const std::int64_t features = std::ssize(plan.features());
    const std::int64_t features_of_each = arrays_.size() == 1 ? features : 1;
    bool uneven = varies();
    for (std::int64_t i = 0; const FeatureInput& arrays : arrays_) {
      const CheckedFeature& first = plan.features()[i].feature;
      check_arrays(owner(i), arrays, signature.weights_by_position ? features_of_each : 0, visit);
      require_signature(
          owner(i), arrays, signature,
          arrays_.size() == 1 ? plan.weighted() : first.weighted && !first.has_own_weights);
      if (i == 0) batch_ = count_of(arrays.bags);
      uneven |= count_of(arrays.bags) != batch_;
      shares_ |= is_shared(arrays);
      rows_read_and_written_ += arrays.indices.size + count_of(arrays.bags);
      ++i;
    }
    if (uneven || shares_) [[unlikely]] {
      check_uneven(output_rows);
    } else {
      rows_ = batch_ = features_of_each == 1 ? batch_ : batch_of({""}, batch_, features);
    }
  }
  CheckedRequest(const CheckedRequest&) = delete;

  // Whether the output is one row, with a block for each feature.
  [[nodiscard]] bool in_blocks() const { return varies() && !shares_; }
  // Whether some feature is shared, and whether its samples choose among several bags.
  [[nodiscard]] bool shares() const { return shares_; }
  [[nodiscard]] bool chooses() const { return chooses_; }
  [[nodiscard]] std::int64_t output_rows() const { return rows_; }
  [[nodiscard]] std::int64_t output_width() const { return width_; }
  [[nodiscard]] std::int64_t most_work() const {
    return rows_read_and_written_ * plan_.most_work();
  }

  // One for all features, or one for each. The kernels may be given others of the same shapes.
  [[nodiscard]] std::span<const FeatureInput> arrays() const { return arrays_; }
  void replace_arrays(std::span<const FeatureInput> arrays) { arrays_ = arrays; }

  // A feature's own sample weights if they go by position, and otherwise all of its array's.
  [[nodiscard]] Vector weights_of(const Piece& piece) const {
    if (piece.feature->feature.has_own_weights) return plan_.own_weights_of(*piece.feature);
    const Vector& all = piece.arrays->sample_weights;
    if (!plan_.signature().weights_by_position || arrays_.size() != 1) return all;
    return positions_of(all, piece.feature - plan_.features().data(), std::ssize(plan_.features()));
  }

  // Of a whole feature that is shared.
  [[nodiscard]] Choices choices_of(const Piece& piece) const {
    const std::int64_t number = arrays_.size() == 1 ? piece.feature - plan_.features().data() : 0;
    return {piece.arrays->choices, number, rows_, piece.range.bags()};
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
      std::int64_t bags = input.count();
      if (arrays_.size() == 1) bags = request_.batch_sizes[number];
      cursor.range = input.range(before.last, before.last + bags, before.limit);
      visit(Piece{feature, &arrays, cursor.range}, input);
    }
  }

  template <class Visit>
  void for_each_feature(Visit visit) const {
    Cursor cursor;
    for_features(cursor, std::ssize(plan_.features()), visit);
  }

  [[nodiscard]] bool looks_for_repeats() const {
    return !searched_ && (rows_ > 1 || varies()) &&
           rows_read_and_written_ >= plan_.call().host.tuning.searched_lookups;
  }
  // Whether one of these whole features repeats a bag in consecutive samples, by a few probes.
  [[nodiscard]] bool any_seems_to_repeat(std::span<const Piece> pieces) const;
  // Finds the repeats now, so that all later steps see the same.
  void keep_repeats(Arena& arena);
  [[nodiscard]] bool has_kept_repeats() const { return !repeats_.empty(); }

  // Calls take(range, times) on the bags of a whole feature that must be pooled. Where `times` is
  // above 1, the range is one bag, which stands for so many.
  template <class Take>
  void for_stretches(const Piece& piece, const Input& input, Take take) const {
    BagRange rest = piece.range;
    const auto take_up_to = [&](const BagRange& run) {
      if (run.first > rest.first)
        take(BagRange{rest.first, run.first, rest.position, run.position}, 1);
      rest = {run.last, rest.last, run.limit, rest.limit};
      if (run.bags() == 0) return;
      take(BagRange{run.first, run.first + 1, run.position,
                    run.position + run.lookups() / run.bags()},
           run.bags());
    };
    if (searched_) {
      auto kept = std::ranges::lower_bound(repeats_, piece.feature, {}, &Repeat::feature);
      for (; kept != repeats_.end() && kept->feature == piece.feature; ++kept)
        take_up_to(kept->run);
    } else if (any_seems_to_repeat({&piece, 1})) {
      for (const EqualBags equal = equal_bags(piece, input); rest.bags() > 0;)
        take_up_to(equal.first_run(rest));
    }
    if (rest.bags() > 0) take(rest, 1);
  }

  // From the statuses of the kernels that ran, or'ed together. Throws at the first fault.
  [[nodiscard]] Report conclude(std::int64_t status) const;

 private:
  struct Repeat {
    const FeaturePlan* feature;
    BagRange run;
  };

  [[nodiscard]] Name owner(std::int64_t arrays) const {
    return request_.by_feature.empty() ? Name{""} : Name{"by_feature", arrays};
  }
  [[nodiscard]] bool varies() const { return !request_.batch_sizes.empty(); }

  void require_bags_of_one() const;
  // Where the features may differ in their numbers of bags.
  void check_uneven(std::int64_t output_rows);
  void check_batch_sizes();
  [[nodiscard]] EqualBags equal_bags(const Piece& piece, const Input& input) const;

  const ForwardPlan& plan_;
  const Request& request_;
  FeatureInput lone_;
  std::span<const FeatureInput> arrays_;  // one for all features, or one for each
  std::int64_t batch_ = 0;                // the bags of each feature in one array for all
  std::int64_t rows_ = 0;
  std::int64_t width_;
  std::int64_t rows_read_and_written_ = 0;
  std::span<const Repeat> repeats_;
  bool searched_ = false;
  bool shares_ = false;
  bool chooses_ = false;
};

}  // namespace bagjit
