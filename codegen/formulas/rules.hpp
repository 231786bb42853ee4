// What each optimizer keeps between steps.
#pragma once

#include <cstdint>

#include "bagjit/train.hpp"

namespace bagjit {

enum class Moment : std::uint8_t { none, per_row, per_element };

struct RuleState {
  Moment first;
  Moment second;
};

bool known(Rule rule);
RuleState rule_state(Rule rule);

}  // namespace bagjit
