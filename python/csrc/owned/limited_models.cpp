// A PreparedModel under a memory limit, for bagjit/serving/_limited.py.
#include <deque>
#include <mutex>

#include "../runtime.hpp"
#include "bagjit/model.hpp"
#include "calls.hpp"

namespace bagjit::python {
namespace {

constexpr const char* limited_kind = "bagjit.LimitedModel";

class LimitedModel {
 public:
  LimitedModel(const std::string& path, const Signature& signature, std::int64_t limit)
      : model(path, signature, options(limit)) {}

  [[nodiscard]] NewVersion latest() const {
    const std::scoped_lock lock(mutex_);
    return latest_;
  }

 private:
  ModelOptions options(std::int64_t limit) {
    const auto keep = [this](const NewVersion& next) {
      NewVersion kept{
          .version = next.version, .attachments = next.attachments, .owner = next.owner};
      const std::scoped_lock lock(mutex_);
      std::swap(latest_, kept);
      return nullptr;
    };
    return {.execution = {.executor = execution().executor}, .build = keep, .memory_limit = limit};
  }

  mutable std::mutex mutex_;
  NewVersion latest_;

 public:
  PreparedModel model;  // after what its `build` writes
};

LimitedModel& limited_in(PyObject* capsule) {
  return *inside<std::unique_ptr<LimitedModel>>(capsule, limited_kind);
}

// From a tuple of (indices, offsets, lengths, sample weights, choices): one for all the features,
// or one for each.
class GivenRequest {
 public:
  explicit GivenRequest(PyObject* inputs) {
    for (PyObject* fields : items_of(inputs)) {
      const auto [indices, offsets, lengths, weights, choices] = unpack<5>(items_of(fields));
      FeatureInput& input = inputs_.emplace_back(FeatureInput{read(indices, "indices").indices()});
      input.bags = Bags::fixed(input.indices.size, 1);
      if (offsets != Py_None) input.bags = Bags::offsets(read(offsets, "offsets").indices());
      if (lengths != Py_None) input.bags = Bags::lengths(read(lengths, "lengths").indices());
      if (weights != Py_None) input.sample_weights = read(weights, "per_sample_weights").vector();
      if (choices != Py_None) input.choices = read(choices, "choices").indices();
    }
  }

  [[nodiscard]] Request of(const PreparedModel& model) const {
    if (inputs_.size() == model.features().size()) return {.by_feature = inputs_};
    const FeatureInput& all = inputs_.at(0);
    return {all.indices, all.bags, all.sample_weights, {}, {}, all.choices};
  }

  Operand& read(PyObject* tensor, const char* name) {
    return read_required(operands_.emplace_back(), tensor, name);
  }

 private:
  std::deque<Operand> operands_;
  std::vector<FeatureInput> inputs_;
};

}  // namespace

Object open_limited_model(Arguments arguments) {
  const auto [given_path, given_limit, output, weights] = unpack<4>(arguments);
  const std::string path = bytes_in(given_path);
  const std::int64_t limit = required_integer(given_limit);
  Signature signature{.output = static_cast<Format>(required_integer(output))};
  if (const auto format = optional_integer(weights))
    signature.sample_weights = static_cast<Format>(*format);
  std::unique_ptr<LimitedModel> opened;
  without_gil([&] { opened = std::make_unique<LimitedModel>(path, signature, limit); });
  return capsule_of(std::move(opened), limited_kind);
}

Object run_limited_model(Arguments arguments) {
  const auto [handle, inputs, outputs] = unpack<3>(arguments);
  const PreparedModel& model = limited_in(handle).model;
  GivenRequest request(inputs);
  std::vector<MutableMatrix> all;
  if (outputs != Py_None) {
    for (PyObject* output : items_of(outputs))
      all.push_back(request.read(output, "output").writable_matrix());
  }
  without_gil([&] {
    if (all.empty()) return model.prefetch(request.of(model));
    model.run(request.of(model), all[0], std::span(all).subspan(1));
  });
  return shared(Py_None);
}

Object score_limited_model(Arguments arguments) {
  const auto [handle, given_feature, indices, offsets, given_queries, given_scores] =
      unpack<6>(arguments);
  const PreparedModel& model = limited_in(handle).model;
  const std::int64_t feature = required_integer(given_feature);
  std::array<Operand, 4> operands;
  const Matrix queries = read_required(operands[0], given_queries, "query").matrix("query");
  const MutableMatrix scores = read_required(operands[1], given_scores, "scores").writable_matrix();
  if (indices == Py_None) {
    without_gil([&] { model.score_all(feature, queries, scores); });
    return shared(Py_None);
  }
  const Indices lookups = read_required(operands[2], indices, "input").indices();
  const Bags bags = Bags::offsets(read_required(operands[3], offsets, "offsets").indices());
  without_gil([&] {
    model.score(feature, lookups, bags, queries, {scores.data, scores.format, scores.width});
  });
  return shared(Py_None);
}

Object update_limited_model(Arguments arguments) {
  const auto [handle, given_path] = unpack<2>(arguments);
  PreparedModel& model = limited_in(handle).model;
  const std::string path = bytes_in(given_path);
  try {
    without_gil([&] { model.update(path); });
  } catch (const Error& error) {
    raise_if_misplaced(error);
    throw;
  }
  return shared(Py_None);
}

Object limited_model_state(Arguments arguments) {
  const PreparedModel& model = limited_in(unpack<1>(arguments)[0]).model;
  const Object rows = owned(PyList_New(0));
  for (const FeatureColumns& feature : model.features())
    append(rows, owned(PyLong_FromLong(__atomic_load_n(&feature.rows, __ATOMIC_RELAXED))));
  const CacheCounts counts = model.cache_counts();
  return owned(Py_BuildValue("kO(llld)", model.version(), rows.get(), counts.hits, counts.misses,
                             counts.bytes_read, counts.changed_share));
}

Object limited_attachments(Arguments arguments) {
  const NewVersion latest = limited_in(unpack<1>(arguments)[0]).latest();
  return dictionary_of(latest.attachments);
}

}  // namespace bagjit::python
