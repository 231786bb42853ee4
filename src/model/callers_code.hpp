// Calling a function that the caller gave.
#pragma once

#include <exception>

#include "runtime/team.hpp"

namespace bagjit {

// What it throws reaches the caller as it is, as an executor's does.
template <class Body>
void run_callers_code(Body body) {
  try {
    body();
  } catch (...) {
    throw ExecutorFailure{std::current_exception()};
  }
}

}  // namespace bagjit
