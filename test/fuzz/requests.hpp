// Turns a fuzzer's bytes into two tables, and the lookups, batches and requests that read them.
#pragma once

#include <array>
#include <deque>
#include <tuple>

#include "choices.hpp"

namespace fuzz {

class Requests : public Choices {
 protected:
  Requests(const std::uint8_t* data, std::size_t size) : Choices(data, size) {
    for (Shape& shape : shapes_) shape = {one_of({5, 1, 40, 0}), width(), float_format()};
  }

  struct Shape {
    std::int64_t rows, width;
    bagjit_format format;
  };

  std::size_t sized(std::size_t size) { return rarely() ? one_of({size - 8, SIZE_MAX}) : size; }
  std::int64_t table_count() { return rarely() ? one_of({0, -1, 1, 65537}) : 2; }
  bagjit_matrix input(const Shape& shape) {
    return matrix<bagjit_matrix>(shape.format, shape.rows, shape.width, Role::input);
  }
  bagjit_mutable_matrix output(const Shape& shape, Role role = Role::output) {
    return matrix<bagjit_mutable_matrix>(shape.format, shape.rows, shape.width, role);
  }
  Shape any_format(const Shape& shape) { return {shape.rows, shape.width, float_format()}; }
  bagjit_indices rows_of(const Shape& shape, std::int64_t count) {
    return integers(enumerator(3), count, [&](auto) { return random_below(shape.rows); });
  }
  template <class Integer>
  std::pair<Integer*, std::int64_t> array_below(std::int64_t size, std::int64_t bound, Role role) {
    const auto value = [&](auto) { return random_below(bound + 1) - 1; };
    const bagjit_indices array = integers(sizeof(Integer) / 4, size, value, role);
    return {static_cast<Integer*>(const_cast<void*>(array.data)), array.size};
  }

  bagjit_bags bags(std::int64_t count, std::int64_t total, bagjit_index_type type) {
    bagjit_bags bags{.form = enumerator(4)};
    const auto start = [&](std::int64_t i) { return i * i * total / std::max(count * count, 1L); };
    const auto length = [&](std::int64_t i) { return start(i + 1) - start(i); };
    if (bags.form == BAGJIT_BAGS_LENGTHS) {
      bags.values = integers(type, count, length);
    } else {
      bags.values = integers(type, count + (bags.form == BAGJIT_BAGS_OFFSETS), start);
    }
    bags.count = bend(count);
    bags.length = bend(total / std::max(count, 1L));
    return bags;
  }

  // Also sets pooled_, the shape of their output.
  const bagjit_lookups* lookups() {
    const bool long_bags = std::max(shapes_[0].width, shapes_[1].width) < 100 && below(8) == 7;
    const std::int64_t total = long_bags ? 1100 : below(40);
    const std::int64_t features = flag() != 0 ? 0 : 1 + below(3);
    bagjit_lookups& made = lookups_.emplace_back(bagjit_lookups{sized(sizeof made)});
    pooled_ = {below(6), 0, shapes_[0].format};
    made.bags = bags(pooled_.rows * std::max(features, 1L), total, enumerator(3));
    made.skip_bad_indices = flag();
    if (features == 0) {
      const std::int64_t table = below(2);
      made.table = bend(table);
      made.indices = rows_of(shapes_[table], total);
      made.pooling = enumerator(4);
      made.has_padding_idx = flag();
      made.padding_idx = bend(below(shapes_[table].rows));
      pooled_.width = shapes_[table].width;
      if (made.pooling == BAGJIT_POOLING_NONE) pooled_.rows = total;
    } else {
      made.indices = rows_of(shapes_[flag()], total);
      auto& list = features_.emplace_back();
      for (std::int64_t i = 0; i < features; ++i) {
        const std::int64_t table = below(2);
        list.push_back(
            {sized(sizeof list[0]), bend(table), enumerator(3), flag(), flag(), bend(0)});
        pooled_.width += shapes_[table].width;
      }
      made.features = list.data();
      made.feature_count = features;
    }
    if (below(4) == 3) {
      made.weights_by_position = flag();
      const std::int64_t count = made.weights_by_position != 0 ? 6 * below(20) : total;
      made.sample_weights = vector<bagjit_vector>(float_format(), count, Role::input);
    }
    if (features != 0 && below(4) == 3) vary_batch_sizes(made);
    if (made.batch_sizes == nullptr && below(4) == 3) {
      const std::int64_t bags = pooled_.rows;
      pooled_.rows = 1 + below(9);
      made.choices = choices(pooled_.rows * std::max(features, 1L), bags);
    }
    return &made;
  }

  bagjit_indices choices(std::int64_t count, std::int64_t bags) {
    return integers(static_cast<bagjit_index_type>(below(3)), count,
                    [&](auto) { return random_below(bags); });
  }

  // Deals the same bags out unevenly.
  void vary_batch_sizes(bagjit_lookups& made) {
    auto& sizes = batch_sizes_.emplace_back();
    std::int64_t left = pooled_.rows * made.feature_count;
    pooled_.rows = 1;
    pooled_.width = 0;
    for (std::int64_t i = 0; i < made.feature_count; ++i) {
      const std::int64_t bags = i + 1 == made.feature_count ? left : below(left + 1);
      left -= bags;
      sizes.push_back(bend(bags));
      pooled_.width += bags * shapes_[made.features[i].table == 1 ? 1 : 0].width;
    }
    made.batch_sizes = sizes.data();
    made.batch_sizes_size = made.feature_count;
  }

  std::vector<bagjit_batch> batches() {
    std::vector<bagjit_batch> list(1 + flag());
    const bagjit_format format = float_format();
    for (bagjit_batch& batch : list) {
      batch = {sized(sizeof batch), lookups()};
      batch.grad_output = input({pooled_.rows, pooled_.width, rarely() ? 0 : format});
      if (below(4) != 3) {
        std::tie(batch.winners, batch.winners_size) =
            array_below<std::int32_t>(pooled_.rows * pooled_.width, 5, Role::input);
      }
    }
    return list;
  }

  std::array<bagjit_table, 2> stored_tables() {
    std::array<bagjit_table, 2> tables{};
    for (int i = 0; i < 2; ++i) {
      Shape stored = shapes_[i];
      if (flag() != 0) stored.format = enumerator(13);
      if (below(4) == 3) {
        stored.rows = below(4);
        std::tie(tables[i].row_map, tables[i].row_map_size) =
            array_below<std::int32_t>(shapes_[i].rows, stored.rows, Role::input);
      }
      tables[i].struct_size = sized(sizeof tables[i]);
      tables[i].weight = input(stored);
    }
    return tables;
  }

  struct Preparation {
    std::vector<bagjit_feature> features;
    bagjit_signature signature;
    bagjit_request request;
  };

  // What prepares an operation for some lookups, and a request that is like them.
  Preparation prepare() {
    const bagjit_lookups& like = *lookups();
    const std::int32_t weighted = like.sample_weights.data != nullptr ? 1 : 0;
    Preparation made{
        {like.features, like.features + like.feature_count},
        {sized(sizeof made.signature), float_format(), rarely() ? enumerator(3) : like.indices.type,
         rarely() ? 0 : 1, like.bags.values.type, rarely() ? flag() : weighted,
         like.sample_weights.format, like.skip_bad_indices, 0, like.weights_by_position},
        {sized(sizeof made.request), like.indices, like.bags, like.sample_weights, nullptr, 0,
         like.batch_sizes, like.batch_sizes_size, like.choices}};
    if (made.features.empty()) {
      made.features.push_back({sizeof(bagjit_feature), like.table, like.pooling, 0,
                               like.has_padding_idx, like.padding_idx});
    }
    if (flag() != 0) return made;
    for (const bagjit_feature& feature : made.features) {
      const std::int64_t total = feature.pooling == BAGJIT_POOLING_NONE ? pooled_.rows : below(40);
      const std::int64_t rows = shapes_[feature.table == 1 ? 1 : 0].rows;
      const auto indices =
          integers(like.indices.type, total, [&](auto) { return random_below(rows); });
      const bool shared = below(4) == 3;
      const std::int64_t count = shared ? 1 + below(3) : pooled_.rows;
      inputs_.push_back(
          {sized(sizeof(bagjit_feature_input)), indices, bags(count, total, like.bags.values.type),
           weighted != 0 ? vector<bagjit_vector>(like.sample_weights.format, total, Role::input)
                         : bagjit_vector{},
           shared ? 1 : 0, shared && count > 1 ? choices(pooled_.rows, count) : bagjit_indices{}});
    }
    if (!rarely()) made.request = {made.request.struct_size};
    made.request.by_feature = inputs_.data();
    made.request.feature_count = rarely() ? one_of({-1, 1, 65537}) : std::ssize(inputs_);
    return made;
  }

  std::array<Shape, 2> shapes_{};
  Shape pooled_{};

 private:
  std::deque<bagjit_lookups> lookups_;
  std::deque<std::vector<bagjit_feature>> features_;
  std::deque<std::vector<std::int64_t>> batch_sizes_;
  std::vector<bagjit_feature_input> inputs_;
};

}  // namespace fuzz
