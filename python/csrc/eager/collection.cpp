// A collection's forward.
#include <algorithm>

#include "../batches.hpp"
#include "../prepared.hpp"
#include "calls.hpp"
#include "join.hpp"
#include "members.hpp"

namespace bagjit::python {
namespace {

std::optional<std::vector<Feature>> features_of(PyObject* positions, const Members& members) {
  if (!PyTuple_Check(positions)) return std::nullopt;
  std::vector<Feature> features(PyTuple_Size(positions));
  for (Py_ssize_t i = 0; Feature & feature : features) {
    const std::int64_t table = integer_of(PyTuple_GetItem(positions, i++)).value_or(-1);
    if (table < 0 || table >= std::ssize(members.features)) return std::nullopt;
    feature = members.features[table];
  }
  return features;
}

// A call's input in any of its layouts. It also tells `features` which of them are weighted.
class Input {
 public:
  Input(PyObject* indices, PyObject* offsets, PyObject* lengths, PyObject* weights)
      : indices_(indices),
        bags_(lengths == Py_None ? offsets : lengths),
        weights_(weights),
        has_lengths_(lengths != Py_None) {}

  [[nodiscard]] bool read(std::span<Feature> features, const Members& members) {
    return is_sequence(indices_) ? read_by_feature(features, members) : read_whole(features);
  }
  [[nodiscard]] const Request& request() const { return request_; }
  [[nodiscard]] std::int64_t samples() const { return samples_; }

 private:
  static bool is_sequence(PyObject* object) {
    return PyList_Check(object) || PyTuple_Check(object);
  }

  bool read_whole(std::span<Feature> features) {
    Arrays& arrays = arrays_.emplace_back();
    if (!arrays.read(indices_, bags_, weights_) || needs_gradient(weights_)) {
      return false;
    }
    std::optional<FeatureInput> input;
    if (arrays.bags) {
      input = arrays.in_bags(has_lengths_ ? Bags::Form::lengths : Bags::Form::offsets);
    } else if (arrays.indices.dims() == 2 && arrays.indices.sizes()[1] == std::ssize(features)) {
      arrays.indices.transpose();
      if (arrays.sample_weights) arrays.sample_weights.transpose();
      input = arrays.one_each();
    }
    if (!input) return false;
    for (Feature& feature : features) feature.weighted = feature.pooling == Pooling::sum;
    request_ = {input->indices, input->bags, input->sample_weights};
    require_within_limit(bag_count(input->bags), "bags");
    samples_ = bag_count(input->bags) / std::ssize(features);
    return !arrays.sample_weights || std::ranges::any_of(features, &Feature::weighted);
  }

  bool read_by_feature(std::span<Feature> features, const Members& members) {
    std::array<Object, 3> lists;
    for (int i = 0; PyObject * given : {indices_, bags_, weights_}) {
      if (given != Py_None) {
        if (!is_sequence(given)) return false;
        lists[i] = owned(PySequence_Tuple(given));
        if (PyTuple_Size(lists[i].get()) != std::ssize(features)) return false;
      }
      ++i;
    }
    arrays_.resize(features.size());
    inputs_.reserve(features.size());
    for (Py_ssize_t i = 0; Feature & feature : features) {
      const auto own = [&](const Object& list) {
        return list ? PyTuple_GetItem(list.get(), i) : Py_None;
      };
      Arrays& arrays = arrays_[i];
      if (!arrays.read(own(lists[0]), own(lists[1]), own(lists[2])) ||
          needs_gradient(own(lists[2]))) {
        return false;
      }
      feature.weighted = static_cast<bool>(arrays.sample_weights);
      const Bags::Form form =
          has_lengths_ ? Bags::Form::lengths : members.offsets_forms[feature.table];
      const std::optional<FeatureInput> input =
          !arrays.bags && arrays.indices.dims() == 1 ? arrays.one_each() : arrays.in_bags(form);
      if (!input || (feature.weighted && feature.pooling != Pooling::sum)) return false;
      inputs_.push_back(*input);
      ++i;
    }
    request_.by_feature = inputs_;
    samples_ = bag_count(inputs_[0].bags);
    require_within_limit(samples_, "bags");
    return true;
  }

  PyObject* indices_;
  PyObject* bags_;
  PyObject* weights_;
  bool has_lengths_;
  std::vector<Arrays> arrays_;
  std::vector<FeatureInput> inputs_;
  Request request_;
  std::int64_t samples_ = 0;
};

}  // namespace

Object pool_collection(Arguments arguments) {
  const auto [modules, positions, dtype, skip_bad_indices, indices, offsets, lengths, weights,
              kind_of] = unpack<9>(arguments);
  Members members;
  if ((offsets != Py_None && lengths != Py_None) || !members.read(modules, kind_of)) return nullptr;
  std::optional<std::vector<Feature>> features = features_of(positions, members);
  const std::optional<ScalarType> type = dtype == Py_None ? members.promoted : float_type_of(dtype);
  Input input(indices, offsets, lengths, weights);
  if (!features || features->empty() || !type || !input.read(*features, members)) return nullptr;
  if (members.trains && weights != Py_None) return nullptr;

  std::int64_t width = 0;
  for (const Feature& feature : *features) width += members.tables[feature.table].weight.width;
  const Tensor output = allocate({input.samples(), width}, *type);
  const MutableMatrix matrix = output_matrix(output);
  const bool skips = is_true(skip_bad_indices);
  OptionalTensor winners;
  ForwardOptions options;
  if (members.trains && std::ranges::count(*features, Pooling::max, &Feature::pooling) != 0) {
    winners = allocate(output.sizes(), ScalarType::Int);
    options.winners = elements_of<std::int32_t>(*winners, ScalarType::Int, "winners");
  }
  Report report;
  std::optional<Joined> joined;
  without_gil([&] {
    std::ranges::fill(options.winners, -1);
    report = run_prepared(members.tables, *features, input.request(), skips, matrix, options);
    if (members.trains && report.skipped == 0) joined = join(input.request());
  });
  if (members.trains && !joined) return nullptr;  // backward takes no bad index

  Object saved = shared(Py_None);
  if (joined) {
    const Object won = winners ? to_python(*winners) : shared(Py_None);
    saved = owned(PyTuple_Pack(3, to_python(joined->indices).get(),
                               to_python(joined->offsets).get(), won.get()));
  }
  const Object skipped = owned(PyLong_FromLongLong(report.skipped));
  return owned(PyTuple_Pack(3, to_python(output).get(), skipped.get(), saved.get()));
}

}  // namespace bagjit::python
