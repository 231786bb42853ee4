// The update rules in fp64.
#pragma once

#include <cstdint>

#include "bagjit/train.hpp"
#include "model/bags.hpp"

namespace bagjit::model {

// A moment has a row for each row of the table: of the table's width, of one value, or empty.
struct Trained {
  Grid weight{};
  Grid first_moment{};
  Grid second_moment{};
};

std::int64_t first_moment_width(Rule rule, std::int64_t width);
std::int64_t second_moment_width(Rule rule, std::int64_t width);

// The weight that FTRL's z stands for, and a z that stands for a weight.
Bounded ftrl_weight(Bounded z, Bounded n, const Optimizer& o);
Bounded ftrl_z(Bounded w, Bounded n, const Optimizer& o);

// Steps count from 1.
void update(Trained& table, const RowGradients& gradients, const Optimizer& optimizer,
            std::int64_t step);

}  // namespace bagjit::model
