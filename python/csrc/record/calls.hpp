// The functions of bagjit._C on recorded gradients, whose arguments bagjit/_C.pyi lists. They run
// no Python for a table in its usual state, and call back for any other.
#pragma once

#include "../eager/objects.hpp"

namespace bagjit::python {

Object part_of_rows(Arguments arguments);
Object rows_of_part(Arguments arguments);
Object sum_parts(Arguments arguments);
Object add_parts(Arguments arguments);

Object record(Arguments arguments);
Object deposit(Arguments arguments);
Object clear_gradients(Arguments arguments);
Object is_due_to_fold(Arguments arguments);

Object moments_of(Arguments arguments);
Object step(Arguments arguments);

}  // namespace bagjit::python
