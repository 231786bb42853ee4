// The functions of bagjit._C, whose arguments bagjit/_C.pyi lists.
//
// Each does an eager call whole, or changes nothing and gives up, by returning null or by throwing.
// Python then gets None, and goes through the operators, which take more and name each fault.
#pragma once

#include "bridge.hpp"

namespace bagjit::python {

Object lookup(Arguments arguments);
Object lookup_packed(Arguments arguments);
Object pool_collection(Arguments arguments);
Object pool_many_directly(Arguments arguments);
Object table_gradient(Arguments arguments);

}  // namespace bagjit::python
