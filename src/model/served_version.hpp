// One version of a served model: its plans, and what it shows to callers.
#pragma once

#include <deque>

#include "model/extras.hpp"
#include "plan/kept_plan.hpp"

namespace bagjit {

std::vector<FeatureColumns> columns_of(const Model& model);
// Callers must be able to go on with the same requests and outputs.
void require_same_interface(const Model& before, const Model& after);

// What all the versions of a model share.
struct Service {
  Service(const Model& model, const Signature& signature, const Execution& execution);

  Signature signature;
  Execution execution;
  std::vector<std::string> quoted_names;
  FeatureTallies tallies;
};

class ServedVersion {
 public:
  // It refers to the service, and to the model's tables and position weights. `overlays` is empty,
  // or has a pointer or a null for each table.
  ServedVersion(const Service& service, const Model& model, std::uint64_t number,
                std::span<const Overlay* const> overlays = {});

  [[nodiscard]] Report run(const Request& request, const MutableMatrix& output,
                           std::span<const MutableMatrix> sequences) const;
  void prefetch(const Request& request) const;

  std::uint64_t number;
  std::shared_ptr<void> object{};

  // Where one of the model's features is planned.
  struct Place {
    const ForwardPlan& plan;
    const FeaturePlan& feature;
    const ServedFeature& served;
  };
  [[nodiscard]] Place place_of(std::int64_t feature) const;

 private:
  // The part of a request by feature that is for `columns_`, with its lists in `arena`.
  [[nodiscard]] Request without_sequences(const Request& request, Arena& arena) const;
  [[nodiscard]] Report run_with_sequences(const Request& request, const MutableMatrix& output,
                                          std::span<const MutableMatrix> sequences) const;

  std::vector<ServedFeature> in_columns_;  // all but the sequences
  std::vector<ServedFeature> in_sequences_;
  std::optional<KeptPlan> columns_;
  std::deque<KeptPlan> sequences_;
};

}  // namespace bagjit
