// The direct calls of bagjit._C, whose arguments bagjit/_C.pyi lists.
//
// Each runs whole, or changes nothing and gives None: for tensors that are not plain, and for bad
// input. Python then names the fault, or takes the same plan to the operators.
#pragma once

#include "bridge.hpp"

namespace bagjit::python {

Object is_watched(Arguments arguments);
Object pool_directly(Arguments arguments);
Object pool_backward_directly(Arguments arguments);
Object call_by_threads(Arguments arguments);
Object look_up(Arguments arguments);
Object new_round(Arguments arguments);
Object close_round(Arguments arguments);
Object reached_calls(Arguments arguments);
Object deposit_sparse(Arguments arguments);
Object total(Arguments arguments);
Object read_tables(Arguments arguments);

}  // namespace bagjit::python
