#include "model/served_version.hpp"

#include <algorithm>
#include <charconv>

#include "batch/choices.hpp"
#include "batch/request.hpp"

namespace bagjit {
namespace {

std::vector<Feature> served_features(const Model& model) {
  const bool pools = std::ranges::any_of(model.features, [](const ModelFeature& named) {
    return named.feature.pooling != Pooling::none;
  });
  std::vector<Feature> all;
  for (const ModelFeature& named : model.features) {
    Feature& feature = all.emplace_back(named.feature);
    if (pools && feature.pooling == Pooling::none && !named.sequence) {
      const Table& table = model.tables[feature.table].table;
      feature.pooling = Pooling::sum;
      feature.whole_values = true;
      if (table.ids == nullptr && !table.hashed) feature.padding_idx.reset();  // read as stored
    }
    feature.weighted &= feature.pooling == Pooling::sum && feature.position_weights.empty();
  }
  return all;
}

// What a request would mean differently to the two, or null.
const char* difference_in_meaning(const FeatureColumns& was, const FeatureColumns& is) {
  if (was.width != is.width) return "width";
  if (was.pooling != is.pooling || was.sequence != is.sequence) return "pooling";
  if (was.keys != is.keys) return "keys (rows, hashed or ids)";
  return was.weighted != is.weighted ? "sample weights" : nullptr;
}

// Each plan checks its own output against its own arrays alone.
void require_outputs_apart(const Request& request, const MutableMatrix& output,
                           std::span<const MutableMatrix> sequences, Arena& arena) {
  List<Rows> views(&arena);
  views.reserve(1 + sequences.size() + 4 * request.by_feature.size());
  views.push_back(checked({"output"}, output, Accepts::floats, max_joined_width));
  for (std::int64_t i = 0; const MutableMatrix& sequence : sequences)
    views.push_back(checked({"sequences", i++}, sequence, Accepts::floats));
  for (std::int64_t i = 0; const FeatureInput& input : request.by_feature) {
    const Name owner{"by_feature", i++};
    views.push_back(checked(owner.field(".indices"), input.indices));
    views.push_back(checked(owner.field(".choices"), input.choices));
    if (input.bags.form != Bags::Form::fixed)
      views.push_back(checked(owner.field(".bags"), input.bags.values));
    if (input.sample_weights.data != nullptr)
      views.push_back(
          checked(owner.field(".sample_weights"), input.sample_weights, Accepts::floats));
  }
  require_all_apart(views);
}

// Every error in a feature's own arrays starts with their name, which counts within the plan.
[[noreturn, gnu::noinline]] void blame_feature(const ForwardPlan& plan, const Error& error) {
  constexpr std::string_view owner = "by_feature[";
  const std::string_view message = error.what();
  std::size_t f = 0;
  if (!message.starts_with(owner)) throw error;
  const char* const rest = std::from_chars(&message[owner.size()], message.end(), f).ptr;
  const ServedFeature& feature = plan.served().each[f];
  fail(error.code(), "feature %s: by_feature[%ld%s", feature.quoted_name, feature.position, rest);
}

Report run_plan(const KeptPlan& kept, const Request& request, const MutableMatrix& output) try {
  return run_request(kept.plan, request, output, {}, nullptr);
} catch (const Error& error) {
  blame_feature(kept.plan, error);
}

}  // namespace

std::vector<FeatureColumns> columns_of(const Model& model) {
  std::vector<FeatureColumns> all;
  std::int64_t columns = 0;
  std::int64_t sequences = 0;
  for (const Feature& feature : served_features(model)) {
    const ModelFeature& named = model.features[all.size()];
    const Table& table = model.tables[feature.table].table;
    const std::int64_t width = table.weight.width;
    KeyKind keys = table.hashed ? KeyKind::hashed : KeyKind::rows;
    if (table.ids != nullptr) keys = KeyKind::ids;
    all.push_back(
        {named.name, named.sequence ? sequences++ : std::exchange(columns, columns + width), width,
         feature.pooling, keys, table.row_map ? std::ssize(*table.row_map) : table.weight.rows,
         feature.weighted, named.sequence});
  }
  return all;
}

void require_same_interface(const Model& before, const Model& after) {
  const auto refuse = [](const std::string& where) {
    throw Error(ErrorCode::wrong_base, "its features differ from those being served in " + where +
                                           ": open it as a new PreparedModel");
  };
  if (!std::ranges::equal(before.features, after.features, {}, &ModelFeature::name,
                          &ModelFeature::name))
    refuse("their names or order");
  const std::array columns{columns_of(before), columns_of(after)};
  const std::array features{served_features(before), served_features(after)};
  for (std::size_t i = 0; i < after.features.size(); ++i) {
    const char* what = difference_in_meaning(columns[0][i], columns[1][i]);
    if (what == nullptr && features[0][i].padding_idx != features[1][i].padding_idx)
      what = "padding_idx";
    if (what != nullptr)
      refuse(std::string("the ") + what + " of " + safetensors::quoted(after.features[i].name));
  }
}

Service::Service(const Model& model, const Signature& signature, const Execution& execution)
    : signature(checked(signature)), execution(execution), tallies(std::ssize(model.features)) {
  if (signature.winners)
    fail(ErrorCode::invalid_argument, "signature.winners: must not be set, since nothing trains");
  const auto pools = [](const ModelFeature& named) {
    return named.feature.pooling != Pooling::none;
  };
  if (signature.sample_weights && std::ranges::none_of(model.features, pools)) {
    fail(ErrorCode::invalid_argument,
         "signature.sample_weights: must not be set, since no feature of the model pools");
  }
  for (const ModelFeature& named : model.features)
    quoted_names.push_back(safetensors::quoted(named.name));
}

ServedVersion::ServedVersion(const Service& service, const Model& model, std::uint64_t number,
                             std::span<const Overlay* const> overlays)
    : number(number) {
  std::vector<Table> tables;
  for (const ModelTable& named : model.tables) tables.push_back(named.table);
  Signature unweighted = service.signature;
  unweighted.sample_weights.reset();
  unweighted.weights_by_position = false;
  in_sequences_.reserve(std::ranges::count(model.features, true, &ModelFeature::sequence));
  std::vector<Feature> in_columns;
  for (std::int64_t f = 0; Feature feature : served_features(model)) {
    const ModelFeature& named = model.features[f];
    const ServedFeature served{service.quoted_names[f].c_str(), f};
    ++f;
    (named.sequence ? in_sequences_ : in_columns_).push_back(served);
    if (!named.sequence) {
      in_columns.push_back(feature);
      continue;
    }
    const std::int64_t t = std::exchange(feature.table, 0);
    sequences_.emplace_back(std::span(&tables[t], 1), std::span(&feature, 1), unweighted,
                            service.execution, nullptr,
                            overlays.empty() ? overlays : overlays.subspan(t, 1),
                            ServedFeatures{{&in_sequences_.back(), 1}, &service.tallies});
  }
  if (in_columns.empty()) return;
  columns_.emplace(tables, in_columns, service.signature, service.execution, nullptr, overlays,
                   ServedFeatures{in_columns_, &service.tallies});
}

ServedVersion::Place ServedVersion::place_of(std::int64_t feature) const {
  const std::int64_t count = std::ssize(in_columns_) + std::ssize(in_sequences_);
  if (feature < 0 || feature >= count) {
    fail(ErrorCode::invalid_argument, "feature = %ld: must be in [0, %ld), the model's features",
         feature, count);
  }
  const std::int64_t column =
      std::ranges::lower_bound(in_columns_, feature, {}, &ServedFeature::position) -
      in_columns_.begin();
  if (column < std::ssize(in_columns_) && in_columns_[column].position == feature)
    return {columns_->plan, columns_->plan.features()[column], in_columns_[column]};
  const ForwardPlan& plan = sequences_[feature - column].plan;
  return {plan, plan.features()[0], in_sequences_[feature - column]};
}

Report ServedVersion::run(const Request& request, const MutableMatrix& output,
                          std::span<const MutableMatrix> sequences) const {
  if (!in_sequences_.empty() || !sequences.empty()) [[unlikely]]
    return run_with_sequences(request, output, sequences);
  return run_plan(*columns_, request, output);
}

void ServedVersion::prefetch(const Request& request) const {
  const auto ask = [](const KeptPlan& kept, const Request& own) {
    try {
      prefetch_request(kept.plan, own);
    } catch (const Error& error) {
      blame_feature(kept.plan, error);
    }
  };
  if (in_sequences_.empty()) return ask(*columns_, request);
  Arena arena(nullptr);
  const Request pooled = without_sequences(request, arena);
  if (columns_) ask(*columns_, pooled);
  for (std::size_t i = 0; i < sequences_.size(); ++i)
    ask(sequences_[i], {.by_feature = request.by_feature.subspan(in_sequences_[i].position, 1)});
}

Request ServedVersion::without_sequences(const Request& request, Arena& arena) const {
  const std::size_t features = in_columns_.size() + in_sequences_.size();
  require_one_layout(request, features);
  const bool varies = !request.batch_sizes.empty();
  if (varies) require_batch_size_count({""}, request.batch_sizes, features);
  const std::int64_t count = std::ssize(in_columns_);
  auto* const inputs = arena.array<FeatureInput>(count);
  auto* const batch_sizes = arena.array<std::int64_t>(count);
  for (std::int64_t i = 0; i < count; ++i) {
    std::construct_at(inputs + i, request.by_feature[in_columns_[i].position]);
    if (varies) batch_sizes[i] = request.batch_sizes[in_columns_[i].position];
  }
  return {.by_feature = {inputs, in_columns_.size()},
          .batch_sizes = {batch_sizes, varies ? in_columns_.size() : 0}};
}

[[gnu::noinline]] Report ServedVersion::run_with_sequences(
    const Request& request, const MutableMatrix& output,
    std::span<const MutableMatrix> sequences) const {
  if (sequences.size() != sequences_.size()) {
    fail(ErrorCode::invalid_argument, "sequences.size = %zu: must be %zu, the model's sequences",
         sequences.size(), sequences_.size());
  }
  ArenaBuffer<32 << 10> memory;
  Arena arena(nullptr, memory);
  const Request pooled = without_sequences(request, arena);
  require_outputs_apart(request, output, sequences, arena);

  Report report;
  if (columns_) {
    report = run_plan(*columns_, pooled, output);
  } else if (output.width != 0) {
    fail(ErrorCode::invalid_argument, "output.width = %ld: must be 0, since all are sequences",
         output.width);
  }
  for (std::size_t i = 0; i < sequences.size(); ++i) {
    const ServedFeature& feature = in_sequences_[i];
    const FeatureInput& input = request.by_feature[feature.position];
    const Name owner{"by_feature", feature.position};
    try {
      if (is_shared(input)) {
        fail(ErrorCode::invalid_argument,
             "%s: must not be shared, nor have choices: a sequence gives "
             "each of its lookups once",
             owner.text().data());
      }
      require_shape(
          checked({"sequences", static_cast<std::int64_t>(i)}, sequences[i], Accepts::floats),
          input.indices.size, sequences_[i].plan.output_width());
    } catch (const Error& error) {
      feature.blame(error);
    }
    const Report part = run_plan(sequences_[i], {.by_feature = {&input, 1}}, sequences[i]);
    report.skipped += part.skipped;
    report.unknown += part.unknown;
  }
  return report;
}

}  // namespace bagjit
