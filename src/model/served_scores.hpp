// Scores on the table of one feature of a served model. Their kernels are made when first needed.
#pragma once

#include "model/served_version.hpp"

namespace bagjit {

Report score_served(const ServedVersion::Place& place, const Indices& indices, const Bags& bags,
                    const Matrix& queries, const MutableVector& scores);
void score_all_served(const ServedVersion::Place& place, const Matrix& queries,
                      const MutableMatrix& scores);

}  // namespace bagjit
