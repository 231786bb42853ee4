// A Trainer that is kept, with its kernels and a workspace.
#include "bagjit/prepared_training.hpp"

#include <atomic>
#include <vector>

#include "batch/signature.hpp"
#include "ops/trainer.hpp"

namespace bagjit {
namespace {

class OnlyCaller {
 public:
  explicit OnlyCaller(std::atomic_flag& busy) : busy_(busy) {
    if (!busy_.test_and_set(std::memory_order_acquire)) return;
    fail(ErrorCode::invalid_argument,
         "another step is running: a prepared training takes one caller at a time");
  }
  OnlyCaller(const OnlyCaller&) = delete;
  ~OnlyCaller() { busy_.clear(std::memory_order_release); }

 private:
  std::atomic_flag& busy_;
};

const Execution& without_workspace(const Execution& execution) {
  if (execution.workspace == nullptr) return execution;
  fail(ErrorCode::invalid_argument,
       "workspace: must be null, since a prepared training has its own");
}

}  // namespace

class PreparedTraining::State {
 public:
  State(std::span<const TrainedTable> tables, std::span<const Feature> features,
        const Optimizer& optimizer, const Signature& signature, const Execution& execution)
      : features_(features_for(std::ssize(tables), features)),
        signature_(checked(signature)),
        execution_(without_workspace(execution)),
        owner_(execution),
        trainer_(owner_, tables, optimizer),
        kernels_(tables.size()) {
    execution_.workspace = &workspace_;
    // An empty batch goes through the checks of the features, and shows which kernels they need.
    FeatureInput none;
    if (signature.sample_weights) none.sample_weights = {this, *signature.sample_weights, 0};
    const std::vector inputs(features_.size(), none);
    const Lookups empty = lookups_of({.by_feature = inputs});
    std::int64_t width = 0;
    for (const Feature& feature : features_) {
      if (feature.table >= 0 && feature.table < std::ssize(tables))
        width += tables[feature.table].weight.width;
    }
    Call call(execution);
    trainer_.keep_kernels(call, {empty, {nullptr, signature.output, 0, width}}, kernels_);
  }

  Report step(const Request& request, const Matrix& grad_output, const StepOptions& options) {
    const OnlyCaller caller(busy_);
    return with_call(execution_, [&](Call& call) {
      if (grad_output.format != signature_.output) {
        fail(ErrorCode::invalid_argument, "grad_output.format = %s: must be %s, the signature's",
             name(grad_output.format), name(signature_.output));
      }
      require_fitting(request);
      const Batch batch{lookups_of(request), grad_output, options.winners};
      return trainer_.step(call, {&batch, 1}, options.lr);
    });
  }

 private:
  [[nodiscard]] Lookups lookups_of(const Request& request) const {
    Lookups lookups{.indices = request.indices,
                    .bags = request.bags,
                    .sample_weights = request.sample_weights,
                    .skip_bad_indices = signature_.skip_bad_indices,
                    .batch_sizes = request.batch_sizes,
                    .by_feature = request.by_feature,
                    .choices = request.choices};
    lookups.weights_by_position =
        signature_.weights_by_position && some_weights(lookups).data != nullptr;
    const Feature& first = features_[0];
    if (features_.size() > 1 || first.pooling != Pooling::none || !request.by_feature.empty()) {
      lookups.features = features_;
      return lookups;
    }
    // In the flat layout, a list of features must be pooled.
    lookups.table = first.table;
    lookups.pooling = Pooling::none;
    lookups.padding_idx = first.padding_idx;
    lookups.translated = first.translated;
    if (!first.weighted) lookups.sample_weights = {};
    return lookups;
  }

  void require_fitting(const Request& request) const {
    const auto require = [&](const Name& owner, const auto& arrays, std::span<const Feature> own) {
      require_signature(owner,
                        {arrays.indices, bags_of(arrays.indices, arrays.bags, own[0].pooling),
                         arrays.sample_weights},
                        signature_,
                        signature_.sample_weights && std::ranges::any_of(own, &Feature::weighted));
    };
    if (request.by_feature.empty()) return require({""}, request, features_);
    require_one_layout(request, features_.size());
    for (std::int64_t f = 0; f < std::ssize(features_); ++f)
      require({"by_feature", f}, request.by_feature[f], {&features_[f], 1});
  }

  std::vector<Feature> features_;
  Signature signature_;
  Execution execution_;
  Call owner_;  // of the trainer's memory
  Trainer trainer_;
  std::vector<KeptKernels> kernels_;
  Workspace workspace_;
  std::atomic_flag busy_;
};

PreparedTraining::PreparedTraining(std::span<const TrainedTable> tables,
                                   std::span<const Feature> features, const Optimizer& optimizer,
                                   const Signature& signature, const Execution& execution)
    : state_(guarded([&] {
        return std::make_unique<State>(tables, features, optimizer, signature, execution);
      })) {}

PreparedTraining::PreparedTraining(PreparedTraining&& other) noexcept = default;
PreparedTraining& PreparedTraining::operator=(PreparedTraining&& other) noexcept = default;
PreparedTraining::~PreparedTraining() = default;

Report PreparedTraining::step(const Request& request, const Matrix& grad_output,
                              const StepOptions& options) {
  return state_->step(request, grad_output, options);
}

}  // namespace bagjit
