// Forward over one table.
#include "../batches.hpp"
#include "../prepared.hpp"
#include "calls.hpp"
#include "settings.hpp"

namespace bagjit::python {
namespace {

std::optional<FeatureInput> input_of(Arrays& arrays, const Feature& feature,
                                     PyObject* include_last_offset) {
  if (feature.pooling == Pooling::none) return arrays.one_each();
  if (arrays.sample_weights && feature.pooling != Pooling::sum) return std::nullopt;
  return arrays.in_bags(is_true(include_last_offset) ? Bags::Form::offsets : Bags::Form::starts);
}

void run(const Table& table, const Feature& feature, const FeatureInput& input,
         const Tensor& output, const OptionalTensor& winners) {
  const MutableMatrix matrix = output_matrix(output);
  ForwardOptions options;
  if (winners) options.winners = elements_of<std::int32_t>(*winners, ScalarType::Int, "winners");
  const Request request{input.indices, feature.pooling == Pooling::none ? Bags{} : input.bags,
                        input.sample_weights};
  without_gil([&] { run_prepared({&table, 1}, {&feature, 1}, request, false, matrix, options); });
}

}  // namespace

Object lookup(Arguments arguments) {
  const auto [weight, indices, offsets, weights, mode, include_last_offset, padding_idx, sparse,
              by_freq, attach] = unpack<10>(arguments);
  Operand stored;
  Arrays arrays;
  if (!stored.read(weight) || !arrays.read(indices, offsets, weights)) return nullptr;
  const std::optional<Table> table = float_table_of(stored);
  const std::optional<Pooling> pooling = mode == Py_Ellipsis ? Pooling::none : pooling_of(mode);
  if (!table || !pooling) return nullptr;
  if (pooling == Pooling::max && (is_true(sparse) || is_true(by_freq))) return nullptr;
  Feature feature{.pooling = *pooling};
  if (!read_padding(padding_idx, *table, feature)) return nullptr;
  const std::optional<FeatureInput> input = input_of(arrays, feature, include_last_offset);
  if (!input) return nullptr;

  const Tensor output =
      allocate_output(arrays.indices.sizes(), {.bags = input->bags, .pooling = *pooling},
                      table->weight.width, stored.type());
  const bool trains = needs_gradient(weight) || needs_gradient(weights);
  OptionalTensor winners;
  if (trains && pooling == Pooling::max) winners = allocate(output.sizes(), ScalarType::Int);
  run(*table, feature, *input, output, winners);
  Object result = to_python(output);
  if (!trains) return result;

  const Settings settings{static_cast<std::int64_t>(input->bags.form),
                          static_cast<std::int64_t>(*pooling), feature.padding_idx.value_or(-1)};
  const Object won = winners ? to_python(*winners) : shared(Py_None);
  const Object packed = owned(PyLong_FromLongLong(settings.packed()));
  const Object done = owned(
      PyTuple_Pack(7, result.get(), indices, offsets, won.get(), packed.get(), sparse, by_freq));
  return call(attach, weight, weights, done.get());
}

Object lookup_packed(Arguments arguments) {
  const auto [indices, offsets, weights, weight, row_map, layout, code, width, mode,
              include_last_offset, padding_idx, dtype] = unpack<12>(arguments);
  Operand stored;
  Operand map;
  Arrays arrays;
  if (!stored.read(weight) || !map.read_optional(row_map) ||
      !arrays.read(indices, offsets, weights) || needs_gradient(weights)) {
    return nullptr;
  }
  const std::optional<std::int64_t> settings = integer_of(code);
  if (!settings) return nullptr;
  std::optional<Table> table = packed_table_of(stored, layout, *settings, width);
  const std::optional<Pooling> pooling = is_text(mode, "none") ? Pooling::none : pooling_of(mode);
  const std::optional<ScalarType> type = float_type_of(dtype);
  if (!table || !pooling || !type) return nullptr;
  if (map) table->row_map = map.int32s();
  Feature feature{.pooling = *pooling};
  if (!read_padding(padding_idx, *table, feature)) return nullptr;
  const std::optional<FeatureInput> input = input_of(arrays, feature, include_last_offset);
  if (!input) return nullptr;

  const Tensor output =
      allocate_output(arrays.indices.sizes(), {.bags = input->bags, .pooling = *pooling},
                      table->weight.width, *type);
  run(*table, feature, *input, output, std::nullopt);
  return to_python(output);
}

}  // namespace bagjit::python
