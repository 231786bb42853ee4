// An Optimizer's settings: checked, and turned into a kernel's options and arguments.
#pragma once

#include "bagjit/train.hpp"
#include "kernel/args.hpp"

namespace bagjit {

void require_rule(Rule rule);
void check(const Optimizer& optimizer);
std::uint8_t options_of(const Optimizer& optimizer, const TrainedTable& table);
void set_scalars(KernelArgs& args, const Optimizer& o, std::int64_t step, std::int64_t id,
                 std::int64_t first_row);

}  // namespace bagjit
