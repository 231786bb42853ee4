// One small checked call for each kind of kernel, for the tests that must meet them all.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "support/executions.hpp"

namespace bagjit::test {

struct Variant {
  std::int64_t width = 37;
  Format format = Format::bf16;
  Placement placement = Placement::before_guard;
};

struct Family {
  std::string name;
  std::function<void(const Variant&, const Executions&)> check;
};

const std::vector<Family>& families();

// Every float format with a tail, and one row wider than the registers.
inline constexpr std::array usual_variants{Variant{37, Format::bf16}, Variant{7, Format::fp16},
                                           Variant{19, Format::fp32}, Variant{547, Format::bf16}};

}  // namespace bagjit::test
