#include "bagjit/convert.hpp"

#include "formulas/formulas.hpp"
#include "plan/call.hpp"

namespace bagjit {
namespace {

// Converts elements [first, first + rows * width) as a matrix.
void convert_as_rows(const Call& call, const Rows& input, const Rows& output, std::int64_t first,
                     std::int64_t rows, int width) {
  if (rows == 0) return;
  KernelKey key{.width = width, .formula = FormulaKind::convert};
  KernelArgs args;
  for (const auto& [stream, view] :
       {std::pair(convert_formula::input, &input), {convert_formula::output, &output}}) {
    key.streams[stream].format = view->format;
    args.streams[stream] = {view->at(0, first), layout(view->format).bytes(width)};
  }
  call.run_rows(*call.kernel(key), args, rows, std::int64_t{4} * width);
}

}  // namespace

void convert(const Vector& input, const MutableVector& output, const Execution& execution) {
  with_call(execution, [&](const Call& call) {
    const Rows in = checked({"input"}, input, Accepts::floats);
    const Rows out = checked({"output"}, output, Accepts::floats);
    require_size(out, in.width, "the input's size");
    require_apart(out, in);
    // Three kernels serve every size.
    std::int64_t done = 0;
    for (const int width : {1024, 16, 1}) {
      const std::int64_t rows = (in.width - done) / width;
      convert_as_rows(call, in, out, done, rows, width);
      done += rows * width;
    }
  });
}

}  // namespace bagjit
