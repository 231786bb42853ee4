// The served models of bagjit.h.
#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "capi/prepared.hpp"

using bagjit::capi::Arguments;
using bagjit::capi::guarded;
using bagjit::capi::required;

struct bagjit_prepared_model {
  std::shared_ptr<bagjit::Executor> executor;
  bagjit::PreparedModel operation;
};

// A run hands out the one of its version, so that it allocates nothing. The version holds it too,
// until its last run has returned.
struct bagjit_model_object {
  std::shared_ptr<void> object;
  std::shared_ptr<const void> attachments;
  std::atomic<std::int64_t> holders = 1;
};

namespace {

std::shared_ptr<void> build_in_c(const bagjit_model_options& options,
                                 const bagjit::NewVersion& next) {
  std::vector<bagjit_attachment> attachments;
  for (const auto& [name, bytes] : next.attachments)
    attachments.push_back({name.c_str(), bytes.data(), bytes.size()});
  const auto* const previous = static_cast<const bagjit_model_object*>(next.previous.get());
  const bagjit_new_version version{sizeof version,
                                   next.version,
                                   attachments.data(),
                                   std::ssize(attachments),
                                   next.same_attachments ? 1 : 0,
                                   bagjit_model_object_get(previous)};
  const std::shared_ptr<bagjit_model_object> held(new bagjit_model_object{nullptr, next.owner},
                                                  bagjit_model_object_release);
  void* object = nullptr;
  if (const bagjit_status status = options.build(options.context, &version, &object)) {
    throw bagjit::Error(static_cast<bagjit::ErrorCode>(status),
                        "options.build refused the version, with " + std::to_string(status));
  }
  if (object == nullptr) return held;
  // A later version may take the object over, and it may still refer to these attachments.
  const auto destroy = [destroy = options.destroy, context = options.context,
                        attachments = next.owner](void* dying) {
    if (destroy != nullptr) destroy(context, dying);
  };
  held->object =
      object == version.previous ? previous->object : std::shared_ptr<void>(object, destroy);
  return held;
}

}  // namespace

bagjit_status bagjit_prepared_model_open(const char* path, const bagjit_signature* signature,
                                         bagjit_loading loading, const bagjit_execution* execution,
                                         bagjit_prepared_model** model) {
  bagjit_model_options options{};
  options.struct_size = sizeof options;
  options.loading = loading;
  options.execution = execution;
  return bagjit_prepared_model_open_with(path, signature, &options, model);
}

bagjit_status bagjit_prepared_model_open_with(const char* path, const bagjit_signature* signature,
                                              const bagjit_model_options* options,
                                              bagjit_prepared_model** model) {
  if (model != nullptr) *model = nullptr;
  bagjit_model_options given{};
  const auto read_options = [&] { given = bagjit::capi::load(options, "options"); };
  if (const bagjit_status status = options != nullptr ? guarded(read_options) : BAGJIT_OK)
    return status;
  return bagjit::capi::run(given.execution, [&](Arguments& in, const bagjit::Execution& how) {
    auto& result = required(model, "model");
    bagjit::ModelOptions own{bagjit::capi::read_enum<bagjit::Loading>(given.loading, "loading"),
                             how};
    if (given.execution == nullptr) own.execution.threads = 1;
    own.memory_limit = given.memory_limit;
    if (given.build != nullptr)
      own.build = [given](const bagjit::NewVersion& next) { return build_in_c(given, next); };
    result = new bagjit_prepared_model{
        bagjit::capi::keep_executor(own.execution),
        bagjit::PreparedModel(&required(path, "path"), in.one(signature, "signature"), own)};
  });
}

void bagjit_prepared_model_destroy(bagjit_prepared_model* model) { delete model; }

void* bagjit_model_object_get(const bagjit_model_object* object) {
  return object == nullptr ? nullptr : object->object.get();
}

void bagjit_model_object_release(bagjit_model_object* object) {
  if (object == nullptr || --object->holders != 0) return;
  object->object.reset();  // before the attachments that it may refer to
  delete object;
}

bagjit_status bagjit_prepared_model_run(const bagjit_prepared_model* model,
                                        const bagjit_request* request,
                                        const bagjit_mutable_matrix* output,
                                        bagjit_report* report) {
  return bagjit_prepared_model_run_with(model, request, output, nullptr, 0, nullptr, report);
}

bagjit_status bagjit_prepared_model_run_with(const bagjit_prepared_model* model,
                                             const bagjit_request* request,
                                             const bagjit_mutable_matrix* output,
                                             const bagjit_mutable_matrix* sequences,
                                             int64_t sequence_count, bagjit_model_object** object,
                                             bagjit_report* report) {
  if (object != nullptr) *object = nullptr;
  return bagjit::capi::run_request(
      request, report, [&](Arguments& in, const bagjit::Request& read) {
        const bagjit::ModelReport done =
            required(model, "model")
                .operation.run(read, in.one(output, "output"),
                               in.many(sequences, sequence_count, "sequences", "sequence_count"));
        if (object != nullptr && done.object != nullptr) {
          *object = static_cast<bagjit_model_object*>(done.object.get());
          ++(*object)->holders;
        }
        return static_cast<const bagjit::Report&>(done);
      });
}

bagjit_status bagjit_prepared_model_score(const bagjit_prepared_model* model, int64_t feature,
                                          const bagjit_indices* indices, const bagjit_bags* bags,
                                          const bagjit_matrix* queries,
                                          const bagjit_mutable_vector* scores,
                                          bagjit_report* report) {
  return bagjit::capi::run(nullptr, [&](Arguments& in, const bagjit::Execution& /*how*/) {
    bagjit::capi::report_to(report, [&] {
      return required(model, "model")
          .operation.score(feature, in.one(indices, "indices"), in.one(bags, "bags"),
                           in.one(queries, "queries"), in.one(scores, "scores"));
    });
  });
}

bagjit_status bagjit_prepared_model_score_all(const bagjit_prepared_model* model, int64_t feature,
                                              const bagjit_matrix* queries,
                                              const bagjit_mutable_matrix* scores,
                                              bagjit_report* report) {
  return bagjit::capi::run(nullptr, [&](Arguments& in, const bagjit::Execution& /*how*/) {
    bagjit::capi::report_to(report, [&] {
      return required(model, "model")
          .operation.score_all(feature, in.one(queries, "queries"), in.one(scores, "scores"));
    });
  });
}

bagjit_status bagjit_prepared_model_prefetch(const bagjit_prepared_model* model,
                                             const bagjit_request* request) {
  return bagjit::capi::run_request(request, nullptr,
                                   [&](Arguments& /*in*/, const bagjit::Request& read) {
                                     required(model, "model").operation.prefetch(read);
                                     return bagjit::Report{};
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
    const bagjit::FeatureColumns& own = all[feature];
    bagjit::capi::Output(columns, "columns")
        .store({0, own.name.c_str(), own.first, own.width, static_cast<bagjit_pooling>(own.pooling),
                static_cast<bagjit_key_kind>(own.keys),
                __atomic_load_n(&own.rows, __ATOMIC_RELAXED), own.weighted ? 1 : 0,
                own.sequence ? 1 : 0});
  });
}

bagjit_status bagjit_prepared_model_counts(const bagjit_prepared_model* model,
                                           bagjit_feature_counts* counts, int64_t feature_count) {
  return guarded([&] {
    const std::vector<bagjit::FeatureCounts> all = required(model, "model").operation.counts();
    if (feature_count != std::ssize(all))
      bagjit::capi::refuse("feature_count", feature_count, "must be the model's");
    const std::size_t stride = bagjit::capi::size_of(counts, "counts");
    for (std::int64_t i = 0; const auto& [ids, unknown, skipped] : all) {
      bagjit_feature_counts* const own = bagjit::capi::element(counts, stride, i++);
      own->struct_size = stride;
      bagjit::capi::Output(own, "counts").store({0, ids, unknown, skipped});
    }
  });
}

bagjit_status bagjit_prepared_model_cache_counts(const bagjit_prepared_model* model,
                                                 bagjit_cache_counts* counts) {
  return guarded([&] {
    const bagjit::CacheCounts own = required(model, "model").operation.cache_counts();
    bagjit::capi::Output(counts, "counts")
        .store({0, own.hits, own.misses, own.bytes_read, own.changed_share});
  });
}
