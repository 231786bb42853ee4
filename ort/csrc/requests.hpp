// How a node's inputs make a request, and the shape of its output. Both operators share it.
#pragma once

#include <limits>

#include "arrays.hpp"
#include "bagjit/prepared.hpp"

namespace bagjit::ort {

inline constexpr std::int64_t none = -1;  // in place of an input's position
inline constexpr std::int64_t not_masked = std::numeric_limits<std::int64_t>::max();

// An attribute with a value for each of `count` features, or `absent` for each if it has none.
template <class Value>
std::vector<Value> one_for_each(const char* name, std::vector<Value> values, std::size_t count,
                                std::optional<std::type_identity_t<Value>> absent = {}) {
  if (values.empty() && absent) values.assign(count, *absent);
  if (values.size() == count) return values;
  refuse(std::string("the attribute ") + name + " has " + std::to_string(values.size()) +
         " values: must have " + std::to_string(count));
}

// The position of each feature's word among `known`.
std::vector<std::size_t> choices(const Node& node, const char* name, std::size_t count,
                                 std::span<const char* const> known);

// An attribute that holds the position of an input for each feature.
std::vector<std::int64_t> positions(const Node& node, const char* name, std::size_t count,
                                    bool is_required);

enum class Form : std::uint8_t { each, last_axis, starts, offsets, all_offsets, lengths };

// The inputs of one feature, or of all of them in the flat layout.
struct Source {
  std::int64_t indices, column, bags, weights;
  Form form;
  // For a table that the node holds:
  std::int64_t rows = 0;
  std::string table{};
  bool wraps = false;
  std::optional<std::int64_t> masked{};
};

std::vector<Source> sources_of(const Node& node);

class Requests {
 public:
  Requests(const Node& node, std::vector<Source> sources, std::int64_t features,
           std::int64_t width);

  [[nodiscard]] std::span<const Source> sources() const { return sources_; }

  // Calls `serve(request, output)`.
  template <class Serve>
  void run(const Run& run, Serve serve) const {
    Arrays arrays(run, names_);
    std::vector<FeatureInput> inputs(sources_.size());
    const MutableMatrix output = read(run, arrays, inputs);
    Request request;
    if (inputs.size() == 1) {
      request = {inputs[0].indices, inputs[0].bags, inputs[0].sample_weights};
    } else {
      request.by_feature = inputs;
    }
    try {
      serve(request, std::span<const FeatureInput>(inputs), output);
    } catch (const Error& error) {
      if (error.code() == ErrorCode::bad_index) name_bad_index(arrays);
      throw;
    }
  }

 private:
  MutableMatrix read(const Run& run, Arrays& arrays, std::span<FeatureInput> inputs) const;
  // Returns the shape that its bags have.
  Shape read(const Source& source, Arrays& arrays, FeatureInput& input) const;
  [[nodiscard]] Shape batch_of(const Source& source, Shape bags) const;
  void name_bad_index(Arrays& arrays) const;

  std::vector<std::string> names_;
  std::vector<Source> sources_;
  std::int64_t features_of_each_;
  std::int64_t width_;
  std::optional<std::int64_t> batch_rank_;
  Shape row_shape_;
};

}  // namespace bagjit::ort
