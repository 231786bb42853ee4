// The prepared operations of bagjit.h.
#include "capi/prepared.hpp"

#include <memory>

using bagjit::capi::Arguments;
using bagjit::capi::keep_executor;
using bagjit::capi::required;
using bagjit::capi::run;
using bagjit::capi::run_request;

struct bagjit_prepared_forward {
  std::shared_ptr<bagjit::Executor> executor;  // shared with the operations tuned from this one
  bagjit::PreparedForward operation;
};

struct bagjit_prepared_scores {
  std::shared_ptr<bagjit::Executor> executor;
  bagjit::PreparedScores operation;
};

struct bagjit_prepared_training {
  std::shared_ptr<bagjit::Executor> executor;
  bagjit::PreparedTraining operation;
};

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
