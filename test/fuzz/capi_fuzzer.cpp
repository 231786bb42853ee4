// Makes one call of the C API on each instruction set. No call may touch memory that it was not
// given or report an internal fault, an error changes no state, and all give the same result.
#include <array>
#include <tuple>

#include "requests.hpp"

namespace fuzz {
namespace {

class Call : Requests {
 public:
  Call(const std::uint8_t* data, std::size_t size, bagjit_isa isa) : Requests(data, size) {
    execution_.has_isa = 1;
    execution_.isa = isa;
    execution_.has_prefetch = flag();
    execution_.prefetch_distance = rarely() ? one_of({-1, 1025}) : one_of({0, 1, 32, 1024});
    execution_.prefetch_level = enumerator(3);
    executor_.workers = rarely() ? one_of({0, -1, INT32_MAX}) : one_of({1, 2, 3, 64});
    if (flag() != 0) execution_.executor = &executor_;
  }

  using Result = std::tuple<bagjit_status, std::int64_t, std::vector<std::uint8_t>>;

  Result run() {
    const auto operation =
        one_of({&Call::forward, &Call::backward, &Call::sparse_backward, &Call::train_step,
                &Call::sample_weights_backward, &Call::renorm, &Call::convert, &Call::quantize,
                &Call::dequantize, &Call::norm_forward, &Call::norm_backward,
                &Call::input_block_forward, &Call::input_block_backward, &Call::prepared_forward,
                &Call::prepared_training, &Call::score, &Call::score_all, &Call::prepared_scores});
    const bagjit_status status = (this->*operation)();
    require(status != BAGJIT_ERROR_INTERNAL, "no internal fault");
    require(status != BAGJIT_ERROR_OUT_OF_MEMORY, "a small call needs little memory");
    return {status, report_.skipped, buffers.results(status == BAGJIT_OK)};
  }

 private:
  template <class... Parameters, class... Arguments>
  bagjit_status call(bagjit_status (*function)(Parameters...), const Arguments&... arguments) {
    buffers.remember();
    if constexpr (sizeof...(Parameters) == sizeof...(Arguments) + 2) {
      return function(arguments..., &execution_, &report_);
    } else {
      return function(arguments..., &execution_);
    }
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
    // Without samples, a shared feature may have any number of bags. Tuning has at least one.
    if (status == BAGJIT_OK && pooled.rows != 0 && below(32) == 31) {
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

  // Scores take one feature, with neither pooling nor weights.
  bagjit_lookups scored_lookups() {
    bagjit_lookups made{sized(sizeof made)};
    const std::int64_t total = shapes_[0].width < 100 && below(8) == 7 ? 1100 : below(40);
    pooled_ = {below(6), shapes_[0].width, float_format()};
    made.indices = rows_of(shapes_[0], total);
    made.bags = bags(pooled_.rows, total, enumerator(3));
    made.has_padding_idx = flag();
    made.padding_idx = bend(below(shapes_[0].rows));
    made.skip_bad_indices = flag();
    return rarely() ? *lookups() : made;
  }
  bagjit_mutable_vector scores_of(const bagjit_lookups& scored, bagjit_format format) {
    const std::int64_t size = std::clamp(scored.indices.size, 0L, 2000L);
    return vector<bagjit_mutable_vector>(format, size, Role::output);
  }

  bagjit_status score() {
    const auto tables = stored_tables();
    const auto scored = scored_lookups();
    const auto queries = input(pooled_);
    const auto scores = scores_of(scored, float_format());
    return call(bagjit_score, tables.data(), &scored, &queries, &scores);
  }

  bagjit_status score_all() {
    const auto tables = stored_tables();
    const Shape asked{below(6), shapes_[0].width, float_format()};
    const auto queries = input(asked);
    const auto scores = output({asked.rows, shapes_[0].rows, float_format()});
    return call(bagjit_score_all, tables.data(), &queries, &scores);
  }

  bagjit_status prepared_scores() {
    const auto tables = stored_tables();
    const auto scored = scored_lookups();
    const bagjit_signature signature{sized(sizeof signature),
                                     pooled_.format,
                                     scored.indices.type,
                                     1,
                                     scored.bags.values.type,
                                     0,
                                     0,
                                     scored.skip_bad_indices};
    const auto queries = input(pooled_);
    const auto scores = scores_of(scored, pooled_.format);
    buffers.remember();
    bagjit_prepared_scores* prepared = nullptr;
    bagjit_status status = bagjit_prepared_scores_create(
        tables.data(), &signature, scored.has_padding_idx != 0 ? &scored.padding_idx : nullptr,
        &execution_, &prepared);
    if (status == BAGJIT_OK)
      status = bagjit_prepared_scores_run(prepared, &scored.indices, &scored.bags, &queries,
                                          &scores, &report_);
    bagjit_prepared_scores_destroy(prepared);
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
  bagjit_norm norm_{};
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
