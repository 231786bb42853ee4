// The prepared operations of bagjit.h.
#include <memory>

#include "capi/arguments.hpp"

using bagjit::capi::Arguments;
using bagjit::capi::CallbackExecutor;
using bagjit::capi::guarded;
using bagjit::capi::required;
using bagjit::capi::run;

struct bagjit_prepared_forward {
  std::shared_ptr<bagjit::Executor> executor;  // shared with the operations tuned from this one
  bagjit::PreparedForward operation;
};

struct bagjit_prepared_model {
  std::shared_ptr<bagjit::Executor> executor;
  bagjit::PreparedModel operation;
};

struct bagjit_prepared_scores {
  std::shared_ptr<bagjit::Executor> executor;
  bagjit::PreparedScores operation;
};

struct bagjit_prepared_training {
  std::shared_ptr<bagjit::Executor> executor;
  bagjit::PreparedTraining operation;
};

namespace {

// Gives `how` an executor that outlives the call's arguments.
std::shared_ptr<bagjit::Executor> keep_executor(bagjit::Execution& how) {
  if (how.executor == nullptr) return nullptr;
  auto kept = std::make_shared<CallbackExecutor>(static_cast<CallbackExecutor&>(*how.executor));
  how.executor = kept.get();
  return kept;
}

template <std::size_t features, class Body>
[[gnu::noinline]] bagjit::Report on_stack(const bagjit_request* request, Body& body) {
  // NOLINTNEXTLINE(*-member-init): raw memory
  alignas(std::max_align_t) std::array<std::byte, features * sizeof(bagjit::FeatureInput)> buffer;
  Arguments in(buffer);
  return body(in, in.one(request, "request"));
}

// Runs body(arguments, request). Only a request of many features takes much of the stack.
template <class Body>
bagjit_status run_request(const bagjit_request* request, bagjit_report* report,
                          Body body) noexcept {
  return guarded([&] {
    bagjit::capi::report_to(report, [&] {
      const bool few = bagjit::capi::load(request, "request").feature_count <= 64;
      return few ? on_stack<64>(request, body) : on_stack<512>(request, body);
    });
  });
}

}  // namespace

bagjit_status bagjit_prepared_forward_create(const bagjit_table* tables, int64_t table_count,
                                             const bagjit_feature* features, int64_t feature_count,
                                             const bagjit_signature* signature,
                                             const bagjit_execution* execution,
                                             bagjit_prepared_forward** prepared) {
  if (prepared != nullptr) *prepared = nullptr;
  return run(execution, [&](Arguments& in, bagjit::Execution how) {
    auto& result = required(prepared, "prepared");
    if (execution == nullptr) how.threads = 1;
    result =
        new bagjit_prepared_forward{keep_executor(how),
                                    {in.many(tables, table_count, "tables", "table_count"),
                                     in.many(features, feature_count, "features", "feature_count"),
                                     in.one(signature, "signature"), how}};
  });
}

void bagjit_prepared_forward_destroy(bagjit_prepared_forward* prepared) { delete prepared; }

bagjit_status bagjit_prepared_forward_run(const bagjit_prepared_forward* prepared,
                                          const bagjit_request* request,
                                          const bagjit_mutable_matrix* output,
                                          const bagjit_forward_options* options,
                                          bagjit_report* report) {
  return run_request(request, report, [&](Arguments& in, const bagjit::Request& read) {
    return required(prepared, "prepared")
        .operation.run(read, in.one(output, "output"), in.optional(options, "options"));
  });
}

bagjit_status bagjit_prepared_forward_tuned(const bagjit_prepared_forward* prepared,
                                            const bagjit_request* sample, int64_t request_count,
                                            bagjit_prepared_forward** tuned) {
  if (tuned != nullptr) *tuned = nullptr;
  return run(nullptr, [&](Arguments& in, const bagjit::Execution& /*how*/) {
    auto& result = required(tuned, "tuned");
    const auto& [executor, operation] = required(prepared, "prepared");
    result = new bagjit_prepared_forward{
        executor, operation.tuned(in.many(sample, request_count, "sample", "request_count"))};
  });
}

int64_t bagjit_prepared_forward_output_width(const bagjit_prepared_forward* prepared) {
  return prepared == nullptr ? 0 : prepared->operation.output_width();
}

bagjit_status bagjit_prepared_scores_create(const bagjit_table* table,
                                            const bagjit_signature* signature,
                                            const int64_t* padding_idx,
                                            const bagjit_execution* execution,
                                            bagjit_prepared_scores** prepared) {
  if (prepared != nullptr) *prepared = nullptr;
  return run(execution, [&](Arguments& in, bagjit::Execution how) {
    auto& result = required(prepared, "prepared");
    if (execution == nullptr) how.threads = 1;
    const auto padding = padding_idx != nullptr ? std::optional(*padding_idx) : std::nullopt;
    result = new bagjit_prepared_scores{
        keep_executor(how), {in.one(table, "table"), in.one(signature, "signature"), padding, how}};
  });
}

void bagjit_prepared_scores_destroy(bagjit_prepared_scores* prepared) { delete prepared; }

bagjit_status bagjit_prepared_scores_run(const bagjit_prepared_scores* prepared,
                                         const bagjit_indices* indices, const bagjit_bags* bags,
                                         const bagjit_matrix* queries,
                                         const bagjit_mutable_vector* scores,
                                         bagjit_report* report) {
  return run(nullptr, [&](Arguments& in, const bagjit::Execution& /*how*/) {
    bagjit::capi::report_to(report, [&] {
      return required(prepared, "prepared")
          .operation.run(in.one(indices, "indices"), in.one(bags, "bags"),
                         in.one(queries, "queries"), in.one(scores, "scores"));
    });
  });
}

bagjit_status bagjit_prepared_scores_run_all(const bagjit_prepared_scores* prepared,
                                             const bagjit_matrix* queries,
                                             const bagjit_mutable_matrix* scores) {
  return run(nullptr, [&](Arguments& in, const bagjit::Execution& /*how*/) {
    required(prepared, "prepared")
        .operation.run_all(in.one(queries, "queries"), in.one(scores, "scores"));
  });
}

bagjit_status bagjit_prepared_training_create(
    const bagjit_trained_table* tables, int64_t table_count, const bagjit_feature* features,
    int64_t feature_count, const bagjit_optimizer* optimizer, const bagjit_signature* signature,
    const bagjit_execution* execution, bagjit_prepared_training** prepared) {
  if (prepared != nullptr) *prepared = nullptr;
  return run(execution, [&](Arguments& in, bagjit::Execution how) {
    auto& result = required(prepared, "prepared");
    result = new bagjit_prepared_training{
        keep_executor(how),
        {in.many(tables, table_count, "tables", "table_count"),
         in.many(features, feature_count, "features", "feature_count"),
         in.one(optimizer, "optimizer"), in.one(signature, "signature"), how}};
  });
}

void bagjit_prepared_training_destroy(bagjit_prepared_training* prepared) { delete prepared; }

bagjit_status bagjit_prepared_training_step(bagjit_prepared_training* prepared,
                                            const bagjit_request* request,
                                            const bagjit_matrix* grad_output,
                                            const bagjit_step_options* options,
                                            bagjit_report* report) {
  return run_request(request, report, [&](Arguments& in, const bagjit::Request& read) {
    return required(prepared, "prepared")
        .operation.step(read, in.one(grad_output, "grad_output"), in.optional(options, "options"));
  });
}

bagjit_status bagjit_prepared_model_open(const char* path, const bagjit_signature* signature,
                                         bagjit_loading loading, const bagjit_execution* execution,
                                         bagjit_prepared_model** model) {
  if (model != nullptr) *model = nullptr;
  return run(execution, [&](Arguments& in, bagjit::Execution how) {
    auto& result = required(model, "model");
    if (execution == nullptr) how.threads = 1;
    result = new bagjit_prepared_model{
        keep_executor(how),
        bagjit::PreparedModel(&required(path, "path"), in.one(signature, "signature"),
                              bagjit::capi::read_enum<bagjit::Loading>(loading, "loading"), how)};
  });
}

void bagjit_prepared_model_destroy(bagjit_prepared_model* model) { delete model; }

bagjit_status bagjit_prepared_model_run(const bagjit_prepared_model* model,
                                        const bagjit_request* request,
                                        const bagjit_mutable_matrix* output,
                                        bagjit_report* report) {
  return run_request(request, report, [&](Arguments& in, const bagjit::Request& read) {
    return required(model, "model").operation.run(read, in.one(output, "output"));
  });
}

bagjit_status bagjit_prepared_model_update(bagjit_prepared_model* model, const char* path) {
  return guarded([&] { required(model, "model").operation.update(&required(path, "path")); });
}

uint64_t bagjit_prepared_model_version(const bagjit_prepared_model* model) {
  return model == nullptr ? 0 : model->operation.version();
}

int64_t bagjit_prepared_model_output_width(const bagjit_prepared_model* model) {
  return model == nullptr ? 0 : model->operation.output_width();
}

int64_t bagjit_prepared_model_feature_count(const bagjit_prepared_model* model) {
  return model == nullptr ? 0 : std::ssize(model->operation.features());
}

bagjit_status bagjit_prepared_model_feature(const bagjit_prepared_model* model, int64_t feature,
                                            bagjit_feature_columns* columns) {
  return guarded([&] {
    const auto all = required(model, "model").operation.features();
    if (feature < 0 || feature >= std::ssize(all))
      bagjit::capi::refuse("feature", feature, "must be one of the model's");
    const auto& [name, first, width] = all[feature];
    bagjit::capi::Output(columns, "columns").store({0, name.c_str(), first, width});
  });
}
