// Makes one call of the C API on each instruction set. No call may touch memory that it was not
// given or report an internal fault, an error changes no state, and all give the same result.
#include <array>
#include <deque>
#include <tuple>

#include "choices.hpp"

namespace fuzz {
namespace {

class Call : Choices {
 public:
  Call(const std::uint8_t* data, std::size_t size, bagjit_isa isa) : Choices(data, size) {
    execution_.has_isa = 1;
    execution_.isa = isa;
    execution_.has_prefetch = flag();
    execution_.prefetch_distance = rarely() ? one_of({-1, 1025}) : one_of({0, 1, 32, 1024});
    execution_.prefetch_level = enumerator(3);
    executor_.workers = rarely() ? one_of({0, -1, INT32_MAX}) : one_of({1, 2, 3, 64});
    if (flag() != 0) execution_.executor = &executor_;
    for (Shape& shape : shapes_) shape = {one_of({5, 1, 40, 0}), width(), float_format()};
  }

  using Result = std::tuple<bagjit_status, std::int64_t, std::vector<std::uint8_t>>;

  Result run() {
    const auto operation = one_of(
        {&Call::forward, &Call::backward, &Call::sparse_backward, &Call::train_step,
         &Call::sample_weights_backward, &Call::renorm, &Call::convert, &Call::quantize,
         &Call::dequantize, &Call::norm_forward, &Call::norm_backward, &Call::input_block_forward,
         &Call::input_block_backward, &Call::prepared_forward, &Call::prepared_training});
    const bagjit_status status = (this->*operation)();
    require(status != BAGJIT_ERROR_INTERNAL, "no internal fault");
    require(status != BAGJIT_ERROR_OUT_OF_MEMORY, "a small call needs little memory");
    return {status, report_.skipped, buffers.results(status == BAGJIT_OK)};
  }

 private:
  struct Shape {
    std::int64_t rows, width;
    bagjit_format format;
  };

  template <class... Parameters, class... Arguments>
  bagjit_status call(bagjit_status (*function)(Parameters...), const Arguments&... arguments) {
    buffers.remember();
    if constexpr (sizeof...(Parameters) == sizeof...(Arguments) + 2) {
      return function(arguments..., &execution_, &report_);
    } else {
      return function(arguments..., &execution_);
    }
  }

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

  bagjit_forward_options forward_options() {
    bagjit_forward_options options{sized(sizeof options)};
    if (flag() != 0) {
      std::tie(options.winners, options.winners_size) =
          array_below<std::int32_t>(pooled_.rows * pooled_.width, 1, Role::output);
    }
    return options;
  }

  bagjit_status forward() {
    const auto tables = stored_tables();
    const bagjit_lookups* looked_up = lookups();
    const auto pooled = output(any_format(pooled_));
    const auto options = forward_options();
    return call(bagjit_forward, tables.data(), table_count(), looked_up, &pooled, &options);
  }

  bagjit_status renorm() {
    const auto table = output(shapes_[0], Role::state);
    const bagjit_renorm_options options{sized(sizeof options), number(1), number(2)};
    return call(bagjit_renorm, &table, lookups(), &options);
  }

  bagjit_status backward() {
    const bagjit_backward_options options{sized(sizeof options), flag(), flag()};
    const Role role = options.accumulate != 0 ? Role::state : Role::output;
    const std::array tables{output(shapes_[0], role), output(shapes_[1], role)};
    const auto list = batches();
    return call(bagjit_backward, tables.data(), table_count(), list.data(), list.size(), &options);
  }

  bagjit_status sparse_backward() {
    std::array<bagjit_sparse_gradient, 2> gradients{};
    for (int i = 0; i < 2; ++i) {
      Shape room = shapes_[i];
      if (below(8) == 7) room.rows = below(4);
      const auto [rows, size] = array_below<std::int64_t>(room.rows, 1, Role::output);
      const std::int64_t table_rows = flag() != 0 ? BAGJIT_MAX_ROWS : bend(shapes_[i].rows);
      gradients[i] = {sized(sizeof gradients[i]), table_rows, rows, size, output(room)};
    }
    const bagjit_backward_options options{sized(sizeof options), rarely(), flag()};
    const auto list = batches();
    return call(bagjit_sparse_backward, gradients.data(), table_count(), list.data(), list.size(),
                &options);
  }

  bagjit_status sample_weights_backward() {
    const std::array tables{input(shapes_[0]), input(shapes_[1])};
    const auto list = batches();
    const std::int64_t size = std::clamp(list[0].lookups->indices.size, 0L, 2000L);
    const auto gradient = vector<bagjit_mutable_vector>(float_format(), size, Role::output);
    return call(bagjit_sample_weights_backward, tables.data(), table_count(), list.data(),
                &gradient);
  }

  bagjit_optimizer any_optimizer() {
    return {sized(sizeof(bagjit_optimizer)),
            enumerator(10),
            number(0.1),
            number(1e-8),
            number(0.9),
            number(0.99),
            number(0.01),
            number(0.9),
            number(1),
            number(0),
            enumerator(2),
            flag(),
            number(1.5),
            flag(),
            number(2),
            flag(),
            enumerator(2),
            random()};
  }

  std::array<bagjit_trained_table, 2> trained_tables(const bagjit_optimizer& optimizer) {
    std::array<bagjit_trained_table, 2> tables{};
    for (int i = 0; i < 2; ++i) {
      bagjit_state_size size{sizeof size};
      bagjit_get_state_size(optimizer.rule, shapes_[i].rows, shapes_[i].width, &size);
      const auto first = vector<bagjit_mutable_vector>(0, size.first_moment, Role::state);
      const auto second = vector<bagjit_mutable_vector>(0, size.second_moment, Role::state);
      auto* steps = reinterpret_cast<std::int64_t*>(buffers.add(8, Role::state));
      *steps = bend(below(3));
      tables[i] = {sized(sizeof tables[i]),
                   output(shapes_[i], Role::state),
                   static_cast<float*>(first.data),
                   first.size,
                   static_cast<float*>(second.data),
                   second.size,
                   rarely() ? nullptr : steps,
                   flag(),
                   bend(i),
                   bend(below(3))};
    }
    return tables;
  }

  bagjit_status train_step() {
    const auto optimizer = any_optimizer();
    const auto tables = trained_tables(optimizer);
    const auto list = batches();
    return call(bagjit_train_step, tables.data(), table_count(), list.data(), list.size(),
                &optimizer);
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

  bagjit_status prepared_forward() {
    const auto tables = stored_tables();
    auto [features, signature, request] = prepare();
    const auto pooled = output({pooled_.rows, pooled_.width, signature.output});
    const auto options = forward_options();
    signature.winners = options.winners_size != 0 || rarely() ? 1 : 0;
    buffers.remember();
    bagjit_prepared_forward* prepared = nullptr;
    bagjit_status status =
        bagjit_prepared_forward_create(tables.data(), table_count(), features.data(),
                                       std::ssize(features), &signature, &execution_, &prepared);
    if (status == BAGJIT_OK)
      status = bagjit_prepared_forward_run(prepared, &request, &pooled, &options, &report_);
    if (status == BAGJIT_OK && below(32) == 31) {
      bagjit_prepared_forward* tuned = nullptr;
      require(bagjit_prepared_forward_tuned(prepared, &request, 1, &tuned) == BAGJIT_OK,
              "a request that runs can be tuned on");
      status = bagjit_prepared_forward_run(tuned, &request, &pooled, &options, &report_);
      bagjit_prepared_forward_destroy(tuned);
    }
    bagjit_prepared_forward_destroy(prepared);
    return status;
  }

  bagjit_status prepared_training() {
    const auto optimizer = any_optimizer();
    const auto tables = trained_tables(optimizer);
    const auto [features, signature, request] = prepare();
    const auto grad_output = input({pooled_.rows, pooled_.width, signature.output});
    bagjit_step_options options{sized(sizeof options), flag(), number(0.2)};
    std::tie(options.winners, options.winners_size) =
        array_below<std::int32_t>(pooled_.rows * pooled_.width, 5, Role::input);
    buffers.remember();
    bagjit_prepared_training* prepared = nullptr;
    bagjit_status status = bagjit_prepared_training_create(
        tables.data(), table_count(), features.data(), std::ssize(features), &optimizer, &signature,
        &execution_, &prepared);
    if (status == BAGJIT_OK)
      status = bagjit_prepared_training_step(prepared, &request, &grad_output, &options, &report_);
    bagjit_prepared_training_destroy(prepared);
    return status;
  }

  bagjit_status convert() {
    const auto from = vector<bagjit_vector>(float_format(), shapes_[0].width, Role::input);
    const auto to = vector<bagjit_mutable_vector>(float_format(), shapes_[0].width, Role::output);
    return call(bagjit_convert, &from, &to);
  }

  Shape quantized() {
    return {shapes_[0].rows, shapes_[0].width, enumerator(9, BAGJIT_FORMAT_INT8)};
  }

  bagjit_status quantize() {
    const auto from = input(shapes_[0]);
    const auto to = output(quantized());
    return call(bagjit_quantize, &from, &to);
  }

  bagjit_status dequantize() {
    const auto from = input(quantized());
    const auto to = output(shapes_[0]);
    return call(bagjit_dequantize, &from, &to);
  }

  template <class View>
  View parameter(Role role) {
    return flag() != 0 ? View{} : vector<View>(float_format(), shapes_[0].width, role);
  }
  const bagjit_norm* norm() {
    norm_ = {sized(sizeof norm_), enumerator(2), parameter<bagjit_vector>(Role::input),
             parameter<bagjit_vector>(Role::input), number(1e-5)};
    return &norm_;
  }
  bagjit_norm_gradients norm_gradients() {
    const std::int32_t accumulate = flag();
    const Role role = accumulate != 0 ? Role::state : Role::output;
    return {sized(sizeof(bagjit_norm_gradients)), accumulate,
            parameter<bagjit_mutable_vector>(role), parameter<bagjit_mutable_vector>(role)};
  }

  bagjit_status norm_forward() {
    const auto from = input(shapes_[0]);
    const auto to = output(any_format(shapes_[0]));
    return call(bagjit_norm_forward, &from, norm(), &to);
  }

  bagjit_status norm_backward() {
    const std::array inputs{input(shapes_[0]), input(any_format(shapes_[0]))};
    const auto to = output(any_format(shapes_[0]));
    const auto gradients = norm_gradients();
    return call(bagjit_norm_backward, inputs.data(), norm(), &inputs[1], &to, &gradients);
  }

  bagjit_input_block block() {
    pooled_ = {below(40), shapes_[0].width, float_format()};
    embeddings_.resize(rarely() ? one_of({0, 4}) : 1 + below(3));
    for (bagjit_embedding& embedding : embeddings_) {
      embedding = {sized(sizeof embedding), input(any_format(shapes_[0])),
                   rows_of(shapes_[0], pooled_.rows), flag(), bend(0)};
    }
    return {sized(sizeof(bagjit_input_block)), embeddings_.data(), std::ssize(embeddings_),
            flag() != 0 ? nullptr : norm()};
  }

  bagjit_status input_block_forward() {
    const auto made = block();
    const auto to = output(pooled_);
    return call(bagjit_input_block_forward, &made, &to);
  }

  bagjit_status input_block_backward() {
    const auto made = block();
    const auto grad_output = input(pooled_);
    const auto parameters = norm_gradients();
    const std::int32_t accumulate = flag();
    std::vector<bagjit_mutable_matrix> tables(flag() != 0 ? 0 : embeddings_.size());
    for (auto& table : tables) {
      table = output(any_format(shapes_[0]), accumulate != 0 ? Role::state : Role::output);
    }
    const bagjit_input_block_gradients gradients{
        sized(sizeof gradients),
        below(4) == 3 ? bagjit_mutable_matrix{} : output(any_format(pooled_)),
        tables.data(),
        std::ssize(tables),
        accumulate,
        flag() != 0 ? nullptr : &parameters};
    return call(bagjit_input_block_backward, &made, &grad_output, &gradients);
  }

  bagjit_executor executor_{sizeof executor_, nullptr, 1,
                            [](void*, std::int64_t count, bagjit_task task, void* context) {
                              while (count-- > 0) task(context, count);
                            }};
  bagjit_execution execution_{.struct_size = sizeof execution_, .threads = 1};
  bagjit_report report_{sizeof report_};
  std::array<Shape, 2> shapes_{};
  Shape pooled_{};
  bagjit_norm norm_{};
  std::deque<bagjit_lookups> lookups_;
  std::deque<std::vector<bagjit_feature>> features_;
  std::deque<std::vector<std::int64_t>> batch_sizes_;
  std::vector<bagjit_feature_input> inputs_;
  std::vector<bagjit_embedding> embeddings_;
};

}  // namespace
}  // namespace fuzz

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const auto expected = fuzz::Call(data, size, BAGJIT_ISA_PORTABLE).run();
  for (const bagjit_isa isa : {BAGJIT_ISA_AVX2, BAGJIT_ISA_AVX512}) {
    std::int32_t supported = 0;
    if (bagjit_supports(isa, &supported) != BAGJIT_OK || supported == 0) continue;
    fuzz::require(fuzz::Call(data, size, isa).run() == expected,
                  "every instruction set gives the same result");
  }
  return 0;
}
