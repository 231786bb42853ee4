// The way in without the dispatcher, which would cost more than a small lookup.
#include <vector>

#include "../backward.hpp"
#include "../forward.hpp"
#include "attributes.hpp"
#include "calls.hpp"
#include "given_tensors.hpp"
#include "operand.hpp"
#include "other_threads.hpp"

namespace bagjit::python {

Object pool_directly(Arguments arguments) {
  const auto [given_plan, given_tensors, attach] = unpack<3>(arguments);
  if (given_plan == Py_None) return nullptr;
  const std::shared_ptr<const Plan> plan = plan_of(text_in(given_plan));
  GivenTensors tensors(given_tensors);
  if (!tensors.are_plain) return nullptr;
  const bool trains = attach != Py_None && tensors.need_gradients();
  Forward forward(*plan, tensors.readers, trains);
  std::vector<Tensor> found;
  without_gil([&] { found = forward.run(); });
  return tensors.results(given_plan, found, trains ? attach : nullptr);
}

// In C++, since Python could let a thread wake between the question and the call.
Object call_by_threads(Arguments arguments) {
  constexpr std::size_t own = 5;
  const auto [count_threads, current_frames, waits, while_others_wait, otherwise] =
      unpack<own>(arguments.first(std::min(own, arguments.size())));
  const Arguments given = arguments.subspan(own);
  const Object all = tuple_of(std::ssize(given), [&](Py_ssize_t at) { return shared(given[at]); });
  const auto is_waiting = [codes = waits](PyObject* top) {
    const int found = PySequence_Contains(codes, attribute<"f_code">(top).get());
    if (found < 0) throw PythonError{};
    return found != 0;
  };
  const bool do_others_wait =
      !is_true(call(count_threads).get()) || all_other_threads(call(current_frames), is_waiting);
  return owned(PyObject_Call(do_others_wait ? while_others_wait : otherwise, all.get(), nullptr));
}

Object pool_backward_directly(Arguments arguments) {
  const auto [plans, given_tensors, given_grads, given_needed] = unpack<4>(arguments);
  GivenTensors tensors(given_tensors);
  GivenTensors grads(given_grads);
  if (!tensors.are_plain || !grads.are_plain) return nullptr;
  const std::vector<bool> needed = flags_in(given_needed);
  Backward backward(text_in(plans), tensors.readers, grads.readers);
  const std::vector<OptionalTensor> found =
      backward.gradients(needed, [](const auto& work) { without_gil(std::cref(work)); });
  return tuple_of(std::ssize(needed), [&](Py_ssize_t at) {
    const OptionalTensor& gradient = found[at];
    return gradient ? to_python(*gradient) : shared(Py_None);
  });
}

// For a small batch's lengths, whose `sum().item()` is mostly overhead.
Object total(Arguments arguments) {
  constexpr std::int64_t most_elements = 1 << 13;
  Operand given;
  if (!given.read(unpack<1>(arguments)[0]) || given.count() > most_elements) return nullptr;
  const Indices values = given.indices();
  std::uint64_t sum = 0;  // which wraps, as PyTorch's does
  for (std::int64_t i = 0; i < values.size; ++i) sum += element(values, i);
  return owned(PyLong_FromLongLong(static_cast<std::int64_t>(sum)));
}

}  // namespace bagjit::python
