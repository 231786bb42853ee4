#include "plan.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <limits>
#include <string>
#include <unordered_map>

namespace bagjit::python {
namespace {

constexpr std::int64_t plan_version = 2;
constexpr std::int64_t columns_form = 4;
// Past this many, a thread forgets its plans and starts again.
constexpr std::size_t most_plans = 1024;

void require_readable(bool holds) {
  if (!holds) refuse("this bagjit cannot read the plan of the lookups: capture the model again");
}

// Reads integers with a space between them. Braces fix the order in which it is called.
class PlanText {
 public:
  PlanText(std::string_view text, Plan& plan) : rest_(text), plan_(&plan) {}

  std::int64_t next(std::int64_t least = absent,
                    std::int64_t most = std::numeric_limits<std::int64_t>::max()) {
    if (rest_.starts_with(' ')) rest_.remove_prefix(1);
    std::int64_t value = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    require_readable(error == std::errc{} && least <= value && value <= most);
    rest_.remove_prefix(end - rest_.data());
    return value;
  }
  bool flag() { return next(0, 1) != 0; }
  [[nodiscard]] bool done() const { return rest_.empty(); }

  PlanBlock block() {
    using enum ScalarType;
    constexpr std::array<std::optional<ScalarType>, 5> types{std::nullopt, Float, BFloat16, Half,
                                                             Double};
    PlanBlock block{types[next(0, types.size() - 1)], flag(), false, false, {}, {}};
    for (std::int64_t left = next(1); left > 0; --left) block.features.push_back(feature());
    for (std::int64_t left = next(1); left > 0; --left) block.inputs.push_back(input());
    require_readable(block.inputs.size() == 1 || block.inputs.size() == block.features.size());
    const std::int64_t chosen = next(0);
    block.shares = chosen != 0;
    require_readable(!block.shares || (chosen == std::ssize(block.inputs) &&
                                       block.features[0].pooling != Pooling::none));
    for (std::int64_t i = 0; i < chosen; ++i) block.inputs[i].choices = position(one_bag);
    block.has_max = std::ranges::count(block.features, Pooling::max, &PlanFeature::pooling) != 0;
    return block;
  }

 private:
  std::int64_t position(std::int64_t least = absent) { return next(least, plan_->tensors - 1); }

  PlanFeature feature() {
    const auto padding = [](std::int64_t row) {
      return row == absent ? std::nullopt : std::optional(row);
    };
    return {.table = position(0),
            .pooling = static_cast<Pooling>(next(0, static_cast<int>(Pooling::none))),
            .padding_idx = padding(next()),
            .width = next(0),
            .sparse = next(0) % 2 != 0,
            .by_freq = flag(),
            .translated = flag(),
            .reads_padding = flag(),
            .code = next(),
            .layout = position(),
            .row_map = position(),
            .number = next()};
  }

  PlanInput::Array array(std::int64_t least) {
    const PlanPiece piece{position(least), next(absent, 1), next(0), next()};
    if (piece.dim == absent) return {piece.tensor, absent};
    require_readable(piece.tensor != absent);
    std::vector<PlanPiece>& pieces = plan_->pieces;
    const std::int64_t number = std::ranges::find(pieces, piece) - pieces.begin();
    if (number == std::ssize(pieces)) pieces.push_back(piece);
    return {piece.tensor, number};
  }

  PlanInput input() {
    PlanInput input{array(0), array(absent), position(), Bags::Form::fixed, false};
    const std::int64_t form = next(0, columns_form);
    input.has_columns = form == columns_form;
    if (!input.has_columns) input.form = static_cast<Bags::Form>(form);
    return input;
  }

  std::string_view rest_;
  Plan* plan_;
};

struct TextHash : std::hash<std::string_view> {
  using is_transparent = void;  // NOLINT(readability-identifier-naming)
};

}  // namespace

Plan::Plan(std::string_view text) {
  PlanText reader(text, *this);
  reader.next(plan_version, plan_version);
  tensors = reader.next(0);
  reader.next(0);  // how many are tables matters only to autograd
  skips = reader.flag();
  scores = reader.flag();
  while (!reader.done()) blocks.push_back(reader.block());
  require_readable(!blocks.empty());
}

std::shared_ptr<const Plan> plan_of(std::string_view text) {
  using Shared = std::shared_ptr<const Plan>;
  thread_local std::unordered_map<std::string, Shared, TextHash, std::equal_to<>> known;
  thread_local const decltype(known)::value_type* last = nullptr;  // which spares most calls a hash
  if (last != nullptr && last->first == text) return last->second;
  if (const auto found = known.find(text); found != known.end()) return (last = &*found)->second;
  last = nullptr;
  if (known.size() == most_plans) known.clear();
  return known.emplace(text, std::make_shared<const Plan>(text)).first->second;
}

}  // namespace bagjit::python
