#include "lookup_plan.hpp"

#include <array>
#include <charconv>

namespace bagjit::python {
namespace {

constexpr std::int64_t plan_version = 2;
constexpr std::array output_types{ScalarType::Float, ScalarType::BFloat16, ScalarType::Half,
                                  ScalarType::Double};

void require_readable(bool holds) {
  if (!holds) refuse("this bagjit cannot read the plan of the lookups: capture the model again");
}

// Integers with a space between them.
class Reader {
 public:
  explicit Reader(std::string_view text) : rest_(text) {}

  std::int64_t operator()() {
    if (rest_.starts_with(' ')) rest_.remove_prefix(1);
    std::int64_t value = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    require_readable(error == std::errc{});
    rest_.remove_prefix(end - rest_.data());
    return value;
  }

  [[nodiscard]] bool done() const { return rest_.empty(); }

 private:
  std::string_view rest_;
};

}  // namespace

LookupPlan::LookupPlan(std::string_view text) {
  Reader next(text);
  const std::int64_t version = next();
  require_readable(version >= 1 && version <= plan_version);
  for (std::int64_t left = next(); left > 0; --left)
    arrays.push_back({next(), next(), next(), next()});
  while (!next.done()) {
    const std::int64_t type = next();
    require_readable(type >= 0 && type < std::ssize(output_types));
    Block& block = blocks.emplace_back(Block{output_types[type], next() != 0, {}});
    for (std::int64_t left = next(); left > 0; --left) {
      block.lookups.push_back({next(), next(), next(), version == 1 ? absent : next(), next(),
                               next(), next(), next(), next(), next(), next(), next()});
      next();  // `sparse` and `by_freq` are for backward
      next();
    }
    require_readable(!block.lookups.empty());
  }
}

}  // namespace bagjit::python
