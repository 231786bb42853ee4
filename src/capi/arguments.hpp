// Reads a C call's arguments as the C++ API's.
#pragma once

#include <array>
#include <memory_resource>
#include <new>
#include <optional>
#include <span>

#include "bagjit/bagjit.hpp"
#include "capi/boundary.hpp"

struct bagjit_workspace : bagjit::Workspace {};
struct bagjit_id_map : bagjit::IdMap {};

namespace bagjit::capi {

class CallbackExecutor final : public Executor {
 public:
  explicit CallbackExecutor(const bagjit_executor& callbacks) : callbacks_(callbacks) {}
  [[nodiscard]] int workers() const override { return callbacks_.workers; }
  void parallel_for(std::int64_t count, Task task, void* context) override {
    callbacks_.parallel_for(callbacks_.pool, count, task, context);
  }

 private:
  bagjit_executor callbacks_;
};

// Owns whatever the arguments of one call point to. It allocates once `buffer` is full.
class Arguments {
 public:
  explicit Arguments(std::span<std::byte> buffer)
      : memory_(buffer.data(), buffer.size(), std::pmr::new_delete_resource()) {}

  template <class Struct>
  auto one(const Struct* source, const Path& path) {
    return read(load(source, path), path);
  }

  // A null pointer gives the defaults.
  template <class Struct>
  auto optional(const Struct* source, const Path& path) {
    return source == nullptr ? decltype(one(source, path)){} : one(source, path);
  }

  template <class Struct>
  auto many(const Struct* source, std::int64_t count, const Path& path, const Path& count_path) {
    using Result = decltype(one(source, path));
    static_assert(std::is_trivially_destructible_v<Result>);
    if (count == 0) return std::span<Result>{};
    check_count(count, count_path);
    const std::size_t stride = size_of(source, path.at(0));
    Result* results = allocator().allocate_object<Result>(count);
    for (std::int64_t i = 0; i < count; ++i) {
      const Path place = path.at(i);
      const Struct* item = element(source, stride, i);
      if (const std::size_t size = size_of(item, place); size != stride) {
        refuse(place.field("struct_size"), static_cast<std::int64_t>(size),
               "must equal that of the array's first struct");
      }
      new (results + i) Result(one(item, place));
    }
    return std::span<Result>(results, count);
  }

 private:
  static void check_count(std::int64_t count, const Path& path);
  std::pmr::polymorphic_allocator<> allocator() { return &memory_; }

  static Indices read(const bagjit_indices& indices, const Path& path);
  static Vector read(const bagjit_vector& vector, const Path& path);
  static MutableVector read(const bagjit_mutable_vector& vector, const Path& path);
  static Matrix read(const bagjit_matrix& matrix, const Path& path);
  static MutableMatrix read(const bagjit_mutable_matrix& matrix, const Path& path);
  static Bags read(const bagjit_bags& bags, const Path& path);
  static Feature read(const bagjit_feature& feature, const Path& path);
  static Table read(const bagjit_table& table, const Path& path);
  static ForwardOptions read(const bagjit_forward_options& options, const Path& path);
  static RenormOptions read(const bagjit_renorm_options& options, const Path& path);
  static BackwardOptions read(const bagjit_backward_options& options, const Path& path);
  static SparseGradient read(const bagjit_sparse_gradient& gradient, const Path& path);
  static Optimizer read(const bagjit_optimizer& optimizer, const Path& path);
  static TrainedTable read(const bagjit_trained_table& table, const Path& path);
  static Norm read(const bagjit_norm& norm, const Path& path);
  static NormGradients read(const bagjit_norm_gradients& gradients, const Path& path);
  static Embedding read(const bagjit_embedding& embedding, const Path& path);
  static FeatureInput read(const bagjit_feature_input& input, const Path& path);
  static Signature read(const bagjit_signature& signature, const Path& path);
  static StepOptions read(const bagjit_step_options& options, const Path& path);
  Request read(const bagjit_request& request, const Path& path);
  Executor* read(const bagjit_executor& executor, const Path& path);
  Execution read(const bagjit_execution& execution, const Path& path);
  Lookups read(const bagjit_lookups& lookups, const Path& path);
  Batch read(const bagjit_batch& batch, const Path& path);
  InputBlock read(const bagjit_input_block& block, const Path& path);
  InputBlockGradients read(const bagjit_input_block_gradients& gradients, const Path& path);

  std::pmr::monotonic_buffer_resource memory_;
};

// Runs body(arguments, execution), with room on the stack for 64 tables, features and inputs.
template <class Body>
bagjit_status run(const bagjit_execution* execution, Body body) noexcept {
  return guarded([&] {
    constexpr std::size_t bytes =
        64 * (sizeof(Table) + sizeof(Feature) + sizeof(FeatureInput)) + 256;
    alignas(std::max_align_t) std::array<std::byte, bytes> buffer;  // NOLINT(*-member-init): raw
    Arguments in(buffer);
    body(in, in.optional(execution, "execution"));
  });
}

// Stores the Report that body() returns.
template <class Body>
void report_to(bagjit_report* report, Body body) {
  bagjit_report unwanted{sizeof unwanted, 0, 0, 0};
  const Output output(report != nullptr ? report : &unwanted, "report");
  const Report result = body();
  output.store({0, result.skipped, result.unknown, result.version});
}

}  // namespace bagjit::capi
