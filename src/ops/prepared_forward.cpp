#include <vector>

#include "bagjit/prepared.hpp"
#include "plan/call.hpp"

namespace bagjit {

struct PreparedForward::State {
  std::vector<Table> tables;
  std::vector<Feature> features;
  Signature signature;
  Execution execution;
  std::int64_t width = 0;
};

PreparedForward::PreparedForward(std::span<const Table> tables, std::span<const Feature> features,
                                 const Signature& signature, const Execution& execution) {
  State state{
      {tables.begin(), tables.end()}, {features.begin(), features.end()}, signature, execution};
  for (std::int64_t t = 0; features.empty() && t < std::ssize(tables); ++t)
    state.features.push_back({t});
  for (const Feature& feature : state.features)
    state.width += state.tables.at(feature.table).weight.width;
  state_ = std::make_shared<State>(state);
}

Report PreparedForward::run(const Request& request, const MutableMatrix& output,
                            const ForwardOptions& options) const {
  const State& s = *state_;
  const auto pool = [&](const auto& input, std::span<const Feature> features,
                        const MutableMatrix& columns) {
    return forward(s.tables,
                   {.indices = input.indices,
                    .bags = input.bags,
                    .sample_weights = input.sample_weights,
                    .skip_bad_indices = s.signature.skip_bad_indices,
                    .features = features},
                   columns, options, s.execution);
  };
  if (request.by_feature.empty()) return pool(request, s.features, output);
  Report report;
  MutableMatrix columns = output;
  if (output.stride_bytes == dense)
    columns.stride_bytes = layout(output.format).bytes(output.width);
  for (std::size_t f = 0; f < s.features.size(); ++f) {
    columns.width = s.tables[s.features[f].table].weight.width;
    report.skipped += pool(request.by_feature[f], {&s.features[f], 1}, columns).skipped;
    columns.data = advance(columns.data, layout(output.format).bytes(columns.width));
  }
  return report;
}

PreparedForward PreparedForward::tuned(std::span<const Request> /*sample*/) const { return *this; }

std::int64_t PreparedForward::output_width() const noexcept { return state_->width; }

}  // namespace bagjit
