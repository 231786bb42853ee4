// What the prepared operations of bagjit.h share.
#pragma once

#include <memory>

#include "capi/arguments.hpp"

namespace bagjit::capi {

// Gives `how` an executor that outlives the call's arguments.
inline std::shared_ptr<Executor> keep_executor(Execution& how) {
  if (how.executor == nullptr) return nullptr;
  auto kept = std::make_shared<CallbackExecutor>(static_cast<CallbackExecutor&>(*how.executor));
  how.executor = kept.get();
  return kept;
}

template <std::size_t features, class Body>
[[gnu::noinline]] Report on_stack(const bagjit_request* request, Body& body) {
  // NOLINTNEXTLINE(*-member-init): raw memory
  alignas(std::max_align_t) std::array<std::byte, features * sizeof(FeatureInput)> buffer;
  Arguments in(buffer);
  return body(in, in.one(request, "request"));
}

// Runs body(arguments, request). Only a request of many features takes much of the stack.
template <class Body>
bagjit_status run_request(const bagjit_request* request, bagjit_report* report,
                          Body body) noexcept {
  return guarded([&] {
    report_to(report, [&] {
      const bool few = load(request, "request").feature_count <= 64;
      return few ? on_stack<64>(request, body) : on_stack<512>(request, body);
    });
  });
}

}  // namespace bagjit::capi
