// The register of formulas, and the two that take a line or two.
#include "formulas/formulas.hpp"

#include <array>

namespace bagjit {

void pool_formula::build(Formula& f, const KernelKey& key) {
  Value result = f.gathered();
  if ((key.options & divides_by_count) != 0) result = result / f.count();
  if ((key.options & adds) != 0) result = f.load(output) + result;
  f.store(output, result);
}

void convert_formula::build(Formula& f, const KernelKey& /*key*/) {
  f.store(output, f.load(input));
}

namespace {

struct Registration {
  const char* name;
  void (*build)(Formula&, const KernelKey&);
};

// In the order of FormulaKind.
constexpr std::array<Registration, 6> registrations{{
    {"pool", pool_formula::build},
    {"convert", convert_formula::build},
    {"quantize", quantize_formula::build},
    {"train", train_formula::build},
    {"norm", norm_formula::build_forward},
    {"norm_backward", norm_formula::build_backward},
}};

}  // namespace

const char* name(FormulaKind kind) { return registrations[static_cast<int>(kind)].name; }

Formula make_formula(const KernelKey& key) {
  Formula formula;
  registrations[static_cast<int>(key.formula)].build(formula, key);
  formula.schedule();
  return formula;
}

}  // namespace bagjit
