// How the operators call the library: on PyTorch's threads, with errors that Python can name.
#pragma once

#include <torch/csrc/stable/library.h>

#include <stdexcept>

#include "bagjit/error.hpp"
#include "bagjit/execution.hpp"

namespace bagjit::python {

// PyTorch's threads, and a workspace that the calling thread keeps between calls.
Execution execution();

// PyTorch turns std::out_of_range into IndexError, and a bagjit::Error into RuntimeError.
template <auto boxed>
void translate_errors(StableIValue* stack, std::uint64_t arguments, std::uint64_t results) {
  try {
    boxed(stack, arguments, results);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::bad_index) throw std::out_of_range(error.what());
    throw;
  }
}

}  // namespace bagjit::python

#define BAGJIT_BOX(function) &::bagjit::python::translate_errors<&TORCH_BOX(function)>
