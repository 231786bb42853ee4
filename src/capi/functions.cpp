// The one-call functions of bagjit.h: each reads its arguments and calls its C++ namesake.
#include "capi/arguments.hpp"

struct bagjit_table_memory : bagjit::TableMemory {
  using TableMemory::TableMemory;
};

using bagjit::capi::Arguments;
using bagjit::capi::element;
using bagjit::capi::guarded;
using bagjit::capi::Output;
using bagjit::capi::read_enum;
using bagjit::capi::required;
using bagjit::capi::run;

namespace {

template <class Body>
bagjit_status run_and_report(const bagjit_execution* execution, bagjit_report* report,
                             Body body) noexcept {
  return run(execution, [&](Arguments& in, const bagjit::Execution& how) {
    bagjit::capi::report_to(report, [&] { return body(in, how); });
  });
}

// A value that the C++ enum cannot hold gets the name of one that it does not use.
template <class Enum>
const char* name_of(std::int32_t value) {
  constexpr std::int32_t unused = std::numeric_limits<std::uint8_t>::max();
  return bagjit::name(static_cast<Enum>(value < 0 || value > unused ? unused : value));
}

}  // namespace

bagjit_status bagjit_forward(const bagjit_table* tables, int64_t table_count,
                             const bagjit_lookups* lookups, const bagjit_mutable_matrix* output,
                             const bagjit_forward_options* options,
                             const bagjit_execution* execution, bagjit_report* report) {
  return run_and_report(execution, report, [&](Arguments& in, const bagjit::Execution& how) {
    return bagjit::forward(in.many(tables, table_count, "tables", "table_count"),
                           in.one(lookups, "lookups"), in.one(output, "output"),
                           in.optional(options, "options"), how);
  });
}

bagjit_status bagjit_renorm(const bagjit_mutable_matrix* table, const bagjit_lookups* lookups,
                            const bagjit_renorm_options* options, const bagjit_execution* execution,
                            bagjit_report* report) {
  return run_and_report(execution, report, [&](Arguments& in, const bagjit::Execution& how) {
    return bagjit::renorm(in.one(table, "table"), in.one(lookups, "lookups"),
                          in.optional(options, "options"), how);
  });
}

bagjit_status bagjit_backward(const bagjit_mutable_matrix* grad_tables, int64_t table_count,
                              const bagjit_batch* batches, int64_t batch_count,
                              const bagjit_backward_options* options,
                              const bagjit_execution* execution, bagjit_report* report) {
  return run_and_report(execution, report, [&](Arguments& in, const bagjit::Execution& how) {
    return bagjit::backward(in.many(grad_tables, table_count, "grad_tables", "table_count"),
                            in.many(batches, batch_count, "batches", "batch_count"),
                            in.optional(options, "options"), how);
  });
}

bagjit_status bagjit_sparse_backward(bagjit_sparse_gradient* gradients, int64_t table_count,
                                     const bagjit_batch* batches, int64_t batch_count,
                                     const bagjit_backward_options* options,
                                     const bagjit_execution* execution, bagjit_report* report) {
  return run_and_report(execution, report, [&](Arguments& in, const bagjit::Execution& how) {
    const auto results = in.many(gradients, table_count, "gradients", "table_count");
    const auto outcome =
        bagjit::sparse_backward(results, in.many(batches, batch_count, "batches", "batch_count"),
                                in.optional(options, "options"), how);
    for (int64_t i = 0; i < table_count; ++i) {
      element(gradients, gradients->struct_size, i)->count = results[i].count;
    }
    return outcome;
  });
}

bagjit_status bagjit_sample_weights_backward(const bagjit_matrix* tables, int64_t table_count,
                                             const bagjit_batch* batch,
                                             const bagjit_mutable_vector* grad_sample_weights,
                                             const bagjit_execution* execution,
                                             bagjit_report* report) {
  return run_and_report(execution, report, [&](Arguments& in, const bagjit::Execution& how) {
    return bagjit::sample_weights_backward(in.many(tables, table_count, "tables", "table_count"),
                                           in.one(batch, "batch"),
                                           in.one(grad_sample_weights, "grad_sample_weights"), how);
  });
}

bagjit_status bagjit_score(const bagjit_table* table, const bagjit_lookups* lookups,
                           const bagjit_matrix* queries, const bagjit_mutable_vector* scores,
                           const bagjit_execution* execution, bagjit_report* report) {
  return run_and_report(execution, report, [&](Arguments& in, const bagjit::Execution& how) {
    return bagjit::score(in.one(table, "table"), in.one(lookups, "lookups"),
                         in.one(queries, "queries"), in.one(scores, "scores"), how);
  });
}

bagjit_status bagjit_score_all(const bagjit_table* table, const bagjit_matrix* queries,
                               const bagjit_mutable_matrix* scores,
                               const bagjit_execution* execution) {
  return run(execution, [&](Arguments& in, const bagjit::Execution& how) {
    bagjit::score_all(in.one(table, "table"), in.one(queries, "queries"), in.one(scores, "scores"),
                      how);
  });
}

bagjit_status bagjit_get_state_size(bagjit_rule rule, int64_t rows, int64_t width,
                                    bagjit_state_size* size) {
  return guarded([&] {
    const auto floats = bagjit::state_size(read_enum<bagjit::Rule>(rule, "rule"), rows, width);
    Output(size, "size").store({0, floats.first_moment, floats.second_moment});
  });
}

bagjit_status bagjit_train_step(const bagjit_trained_table* tables, int64_t table_count,
                                const bagjit_batch* batches, int64_t batch_count,
                                const bagjit_optimizer* optimizer,
                                const bagjit_execution* execution, bagjit_report* report) {
  return run_and_report(execution, report, [&](Arguments& in, const bagjit::Execution& how) {
    return bagjit::train_step(in.many(tables, table_count, "tables", "table_count"),
                              in.many(batches, batch_count, "batches", "batch_count"),
                              in.one(optimizer, "optimizer"), how);
  });
}

bagjit_status bagjit_convert(const bagjit_vector* input, const bagjit_mutable_vector* output,
                             const bagjit_execution* execution) {
  return run(execution, [&](Arguments& in, const bagjit::Execution& how) {
    bagjit::convert(in.one(input, "input"), in.one(output, "output"), how);
  });
}

bagjit_status bagjit_quantize(const bagjit_matrix* input, const bagjit_mutable_matrix* output,
                              const bagjit_execution* execution) {
  return run(execution, [&](Arguments& in, const bagjit::Execution& how) {
    bagjit::quantize(in.one(input, "input"), in.one(output, "output"), how);
  });
}

bagjit_status bagjit_dequantize(const bagjit_matrix* input, const bagjit_mutable_matrix* output,
                                const bagjit_execution* execution) {
  return run(execution, [&](Arguments& in, const bagjit::Execution& how) {
    bagjit::dequantize(in.one(input, "input"), in.one(output, "output"), how);
  });
}

bagjit_status bagjit_quantize_scaled(const bagjit_matrix* input, float scale,
                                     const bagjit_mutable_matrix* output,
                                     const bagjit_execution* execution) {
  return run(execution, [&](Arguments& in, const bagjit::Execution& how) {
    bagjit::quantize_scaled(in.one(input, "input"), scale, in.one(output, "output"), how);
  });
}

bagjit_status bagjit_dequantize_scaled(const bagjit_matrix* input, float scale,
                                       const bagjit_mutable_matrix* output,
                                       const bagjit_execution* execution) {
  return run(execution, [&](Arguments& in, const bagjit::Execution& how) {
    bagjit::dequantize_scaled(in.one(input, "input"), scale, in.one(output, "output"), how);
  });
}

bagjit_status bagjit_fp8_scale(const bagjit_matrix* input, bagjit_format format,
                               const bagjit_execution* execution, float* scale) {
  return run(execution, [&](Arguments& in, const bagjit::Execution& how) {
    float& result = required(scale, "scale");
    result =
        bagjit::fp8_scale(in.one(input, "input"), read_enum<bagjit::Format>(format, "format"), how);
  });
}

bagjit_status bagjit_norm_forward(const bagjit_matrix* input, const bagjit_norm* norm,
                                  const bagjit_mutable_matrix* output,
                                  const bagjit_execution* execution) {
  return run(execution, [&](Arguments& in, const bagjit::Execution& how) {
    bagjit::norm_forward(in.one(input, "input"), in.one(norm, "norm"), in.one(output, "output"),
                         how);
  });
}

bagjit_status bagjit_norm_backward(const bagjit_matrix* input, const bagjit_norm* norm,
                                   const bagjit_matrix* grad_output,
                                   const bagjit_mutable_matrix* grad_input,
                                   const bagjit_norm_gradients* gradients,
                                   const bagjit_execution* execution) {
  return run(execution, [&](Arguments& in, const bagjit::Execution& how) {
    bagjit::norm_backward(in.one(input, "input"), in.one(norm, "norm"),
                          in.one(grad_output, "grad_output"), in.one(grad_input, "grad_input"),
                          in.optional(gradients, "gradients"), how);
  });
}

bagjit_status bagjit_input_block_forward(const bagjit_input_block* block,
                                         const bagjit_mutable_matrix* output,
                                         const bagjit_execution* execution) {
  return run(execution, [&](Arguments& in, const bagjit::Execution& how) {
    bagjit::input_block_forward(in.one(block, "block"), in.one(output, "output"), how);
  });
}

bagjit_status bagjit_input_block_backward(const bagjit_input_block* block,
                                          const bagjit_matrix* grad_output,
                                          const bagjit_input_block_gradients* gradients,
                                          const bagjit_execution* execution) {
  return run(execution, [&](Arguments& in, const bagjit::Execution& how) {
    bagjit::input_block_backward(in.one(block, "block"), in.one(grad_output, "grad_output"),
                                 in.one(gradients, "gradients"), how);
  });
}

const char* bagjit_format_name(bagjit_format format) { return name_of<bagjit::Format>(format); }
const char* bagjit_isa_name(bagjit_isa isa) { return name_of<bagjit::Isa>(isa); }
const char* bagjit_rule_name(bagjit_rule rule) { return name_of<bagjit::Rule>(rule); }
const char* bagjit_version() { return bagjit::version(); }

bagjit_status bagjit_row_bytes(bagjit_format format, int64_t width, int64_t* bytes) {
  return guarded([&] {
    required(bytes, "bytes") =
        bagjit::row_bytes(read_enum<bagjit::Format>(format, "format"), width);
  });
}

bagjit_status bagjit_supports(bagjit_isa isa, int32_t* supported) {
  return guarded([&] {
    required(supported, "supported") = bagjit::supports(read_enum<bagjit::Isa>(isa, "isa")) ? 1 : 0;
  });
}

bagjit_status bagjit_default_isa(bagjit_isa* isa) {
  return guarded([&] { required(isa, "isa") = static_cast<bagjit_isa>(bagjit::default_isa()); });
}

bagjit_status bagjit_cpu_name(const char** name) {
  return guarded([&] { required(name, "name") = bagjit::cpu_name(); });
}

bagjit_status bagjit_get_cache_stats(bagjit_cache_stats* stats) {
  return guarded([&] {
    const bagjit::CacheStats now = bagjit::cache_stats();
    Output(stats, "stats")
        .store({0, now.hits, now.misses, now.evictions, now.fallbacks, now.kernels, now.bytes,
                now.limit});
  });
}

bagjit_status bagjit_set_cache_limit(int64_t bytes) {
  return guarded([&] { bagjit::set_cache_limit(bytes); });
}

bagjit_status bagjit_workspace_create(bagjit_workspace** workspace) {
  return guarded([&] {
    required(workspace, "workspace") = nullptr;
    *workspace = new bagjit_workspace;
  });
}

void bagjit_workspace_destroy(bagjit_workspace* workspace) { delete workspace; }

size_t bagjit_workspace_bytes(const bagjit_workspace* workspace) {
  return workspace == nullptr ? 0 : workspace->bytes();
}

bagjit_status bagjit_table_memory_create(size_t bytes, bagjit_table_memory** memory) {
  return guarded([&] {
    required(memory, "memory") = nullptr;
    *memory = new bagjit_table_memory(bytes);
  });
}

void bagjit_table_memory_destroy(bagjit_table_memory* memory) { delete memory; }

void* bagjit_table_memory_data(const bagjit_table_memory* memory) {
  return memory == nullptr ? nullptr : memory->data();
}

size_t bagjit_table_memory_bytes(const bagjit_table_memory* memory) {
  return memory == nullptr ? 0 : memory->bytes();
}
