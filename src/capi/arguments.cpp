#include "capi/arguments.hpp"

namespace bagjit::capi {
namespace {

template <class T>
std::optional<T> if_set(std::int32_t flag, T value) {
  return flag != 0 ? std::optional(value) : std::nullopt;
}

template <class View, class Struct>
View read_vector(const Struct& vector, const Path& path) {
  return {vector.data, read_enum<Format>(vector.format, path.field("format")), vector.size};
}

template <class View, class Struct>
View read_matrix(const Struct& matrix, const Path& path) {
  if (matrix.stride_bytes == 0 && matrix.rows > 1 && matrix.width > 0) {
    refuse(path.field("stride_bytes"), 0,
           "must be the bytes between rows, BAGJIT_DENSE or BAGJIT_BROADCAST");
  }
  std::int64_t stride = matrix.stride_bytes;
  if (stride == 0) stride = dense;  // at most one row has anything in it
  if (stride == BAGJIT_BROADCAST) stride = 0;
  return {matrix.data, read_enum<Format>(matrix.format, path.field("format")), matrix.rows,
          matrix.width, stride};
}

}  // namespace

void Arguments::check_count(std::int64_t count, const Path& path) {
  static_assert(max_tables == 65'536);
  if (count < 0) refuse(path, count, "must not be negative");
  if (count > max_tables) refuse(path, count, "must be at most 65536", ErrorCode::too_large);
}

Indices Arguments::read(const bagjit_indices& indices, const Path& path) {
  return {indices.data, read_enum<IndexType>(indices.type, path.field("type")), indices.size};
}

Vector Arguments::read(const bagjit_vector& vector, const Path& path) {
  return read_vector<Vector>(vector, path);
}

MutableVector Arguments::read(const bagjit_mutable_vector& vector, const Path& path) {
  return read_vector<MutableVector>(vector, path);
}

Matrix Arguments::read(const bagjit_matrix& matrix, const Path& path) {
  return read_matrix<Matrix>(matrix, path);
}

MutableMatrix Arguments::read(const bagjit_mutable_matrix& matrix, const Path& path) {
  return read_matrix<MutableMatrix>(matrix, path);
}

Bags Arguments::read(const bagjit_bags& bags, const Path& path) {
  return {.form = read_enum<Bags::Form>(bags.form, path.field("form")),
          .values = read(bags.values, path.field("values")),
          .count = bags.count,
          .length = bags.length};
}

Executor* Arguments::read(const bagjit_executor& executor, const Path& path) {
  if (executor.parallel_for == nullptr) refuse_null(path.field("parallel_for"));
  if (executor.workers < 1) refuse(path.field("workers"), executor.workers, "must be at least 1");
  return allocator().new_object<CallbackExecutor>(executor);  // holds nothing to release
}

Execution Arguments::read(const bagjit_execution& execution, const Path& path) {
  Execution result{.threads = execution.threads,
                   .executor = optional(execution.executor, path.field("executor")),
                   .workspace = execution.workspace};
  if (execution.has_isa != 0) result.isa = read_enum<Isa>(execution.isa, path.field("isa"));
  if (execution.has_prefetch != 0) {
    result.prefetch = Prefetch{.distance = execution.prefetch_distance};
    if (execution.prefetch_level != 0) {
      result.prefetch->level =
          read_enum<CacheLevel>(execution.prefetch_level, path.field("prefetch_level"));
    }
  }
  return result;
}

Feature Arguments::read(const bagjit_feature& feature, const Path& path) {
  return {.table = feature.table,
          .pooling = read_enum<Pooling>(feature.pooling, path.field("pooling")),
          .padding_idx = if_set(feature.has_padding_idx, feature.padding_idx),
          .weighted = feature.unweighted == 0,
          .translated = feature.translated != 0};
}

Lookups Arguments::read(const bagjit_lookups& lookups, const Path& path) {
  return {.indices = read(lookups.indices, path.field("indices")),
          .bags = read(lookups.bags, path.field("bags")),
          .pooling = read_enum<Pooling>(lookups.pooling, path.field("pooling")),
          .sample_weights = read(lookups.sample_weights, path.field("sample_weights")),
          .padding_idx = if_set(lookups.has_padding_idx, lookups.padding_idx),
          .skip_bad_indices = lookups.skip_bad_indices != 0,
          .features = many(lookups.features, lookups.feature_count, path.field("features"),
                           path.field("feature_count")),
          .table = lookups.table,
          .batch_sizes = read_span(lookups.batch_sizes, lookups.batch_sizes_size,
                                   path.field("batch_sizes_size")),
          .weights_by_position = lookups.weights_by_position != 0,
          .translated = lookups.translated != 0,
          .by_feature = many(lookups.by_feature, lookups.by_feature_count, path.field("by_feature"),
                             path.field("by_feature_count")),
          .choices = read(lookups.choices, path.field("choices"))};
}

Table Arguments::read(const bagjit_table& table, const Path& path) {
  Table result = read(table.weight, path.field("weight"));
  const auto row_map = read_span(table.row_map, table.row_map_size, path.field("row_map_size"));
  if (table.row_map != nullptr) result.row_map = row_map;
  if (table.scale != 0) result.scale = static_cast<float>(table.scale);
  result.ids = table.ids;
  result.hashed = table.hashed != 0;
  result.default_row = table.default_row != 0;
  return result;
}

ForwardOptions Arguments::read(const bagjit_forward_options& options, const Path& path) {
  return {.winners = read_span(options.winners, options.winners_size, path.field("winners_size"))};
}

RenormOptions Arguments::read(const bagjit_renorm_options& options, const Path& /*path*/) {
  return {.max_norm = options.max_norm, .norm_type = options.norm_type};
}

Batch Arguments::read(const bagjit_batch& batch, const Path& path) {
  return {.lookups = one(batch.lookups, path.field("lookups")),
          .grad_output = read(batch.grad_output, path.field("grad_output")),
          .winners = read_span(batch.winners, batch.winners_size, path.field("winners_size"))};
}

BackwardOptions Arguments::read(const bagjit_backward_options& options, const Path& /*path*/) {
  return {.accumulate = options.accumulate != 0,
          .scale_grad_by_freq = options.scale_grad_by_freq != 0};
}

SparseGradient Arguments::read(const bagjit_sparse_gradient& gradient, const Path& path) {
  return {.table_rows = gradient.table_rows,
          .rows = read_span(gradient.rows, gradient.rows_size, path.field("rows_size")),
          .values = read(gradient.values, path.field("values"))};
}

Optimizer Arguments::read(const bagjit_optimizer& optimizer, const Path& path) {
  return {.rule = read_enum<Rule>(optimizer.rule, path.field("rule")),
          .lr = optimizer.lr,
          .eps = optimizer.eps,
          .beta1 = optimizer.beta1,
          .beta2 = optimizer.beta2,
          .eta = optimizer.eta,
          .momentum = optimizer.momentum,
          .weight_decay = optimizer.weight_decay,
          .decay = read_enum<Decay>(optimizer.decay, path.field("decay")),
          .clip = if_set(optimizer.has_clip, optimizer.clip),
          .grad_scale = optimizer.grad_scale,
          .max_row_norm = if_set(optimizer.has_max_row_norm, optimizer.max_row_norm),
          .scale_grad_by_freq = optimizer.scale_grad_by_freq != 0,
          .rounding = read_enum<Rounding>(optimizer.rounding, path.field("rounding")),
          .seed = optimizer.seed,
          .dampening = optimizer.dampening,
          .nesterov = optimizer.nesterov != 0,
          .maximize = optimizer.maximize != 0,
          .eps_before_correction = optimizer.eps_before_correction != 0,
          .initial_accumulator_value = optimizer.initial_accumulator_value,
          .lr_decay = optimizer.lr_decay,
          .l1 = optimizer.l1,
          .l2 = optimizer.l2};
}

TrainedTable Arguments::read(const bagjit_trained_table& table, const Path& path) {
  return {.weight = read(table.weight, path.field("weight")),
          .first_moment = read_span(table.first_moment, table.first_moment_size,
                                    path.field("first_moment_size")),
          .second_moment = read_span(table.second_moment, table.second_moment_size,
                                     path.field("second_moment_size")),
          .steps = table.steps,
          .id = if_set(table.has_id, table.id),
          .first_row = table.first_row,
          .low_halves =
              read_span(table.low_halves, table.low_halves_size, path.field("low_halves_size"))};
}

FeatureInput Arguments::read(const bagjit_feature_input& input, const Path& path) {
  return {.indices = read(input.indices, path.field("indices")),
          .bags = read(input.bags, path.field("bags")),
          .sample_weights = read(input.sample_weights, path.field("sample_weights")),
          .shared = input.shared != 0,
          .choices = read(input.choices, path.field("choices"))};
}

Request Arguments::read(const bagjit_request& request, const Path& path) {
  return {.indices = read(request.indices, path.field("indices")),
          .bags = read(request.bags, path.field("bags")),
          .sample_weights = read(request.sample_weights, path.field("sample_weights")),
          .by_feature = many(request.by_feature, request.feature_count, path.field("by_feature"),
                             path.field("feature_count")),
          .batch_sizes = read_span(request.batch_sizes, request.batch_sizes_size,
                                   path.field("batch_sizes_size")),
          .choices = read(request.choices, path.field("choices"))};
}

Signature Arguments::read(const bagjit_signature& signature, const Path& path) {
  Signature result{
      .output = read_enum<Format>(signature.output, path.field("output")),
      .index_type = read_enum<IndexType>(signature.index_type, path.field("index_type")),
      .skip_bad_indices = signature.skip_bad_indices != 0,
      .winners = signature.winners != 0,
      .weights_by_position = signature.weights_by_position != 0};
  if (signature.has_bags_type != 0)
    result.bags_type = read_enum<IndexType>(signature.bags_type, path.field("bags_type"));
  if (signature.has_sample_weights != 0)
    result.sample_weights =
        read_enum<Format>(signature.sample_weights, path.field("sample_weights"));
  return result;
}

StepOptions Arguments::read(const bagjit_step_options& options, const Path& path) {
  return {.lr = if_set(options.has_lr, options.lr),
          .winners = read_span(options.winners, options.winners_size, path.field("winners_size"))};
}

Norm Arguments::read(const bagjit_norm& norm, const Path& path) {
  return {.kind = read_enum<NormKind>(norm.kind, path.field("kind")),
          .weight = read(norm.weight, path.field("weight")),
          .bias = read(norm.bias, path.field("bias")),
          .eps = norm.eps};
}

NormGradients Arguments::read(const bagjit_norm_gradients& gradients, const Path& path) {
  return {.weight = read(gradients.weight, path.field("weight")),
          .bias = read(gradients.bias, path.field("bias")),
          .accumulate = gradients.accumulate != 0};
}

Embedding Arguments::read(const bagjit_embedding& embedding, const Path& path) {
  return {.table = read(embedding.table, path.field("table")),
          .indices = read(embedding.indices, path.field("indices")),
          .padding_idx = if_set(embedding.has_padding_idx, embedding.padding_idx)};
}

InputBlock Arguments::read(const bagjit_input_block& block, const Path& path) {
  InputBlock result{.embeddings = many(block.embeddings, block.embedding_count,
                                       path.field("embeddings"), path.field("embedding_count"))};
  if (block.norm != nullptr) result.norm = one(block.norm, path.field("norm"));
  return result;
}

InputBlockGradients Arguments::read(const bagjit_input_block_gradients& gradients,
                                    const Path& path) {
  return {.sum = read(gradients.sum, path.field("sum")),
          .tables = many(gradients.tables, gradients.table_count, path.field("tables"),
                         path.field("table_count")),
          .accumulate = gradients.accumulate != 0,
          .norm = optional(gradients.norm, path.field("norm"))};
}

}  // namespace bagjit::capi
