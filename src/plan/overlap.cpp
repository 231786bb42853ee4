// The check that a call's views are apart, in about n log n steps for n of them.
#include <algorithm>

#include "plan/checks.hpp"

namespace bagjit {
namespace {

constexpr auto start_of = [](const Rows& view) { return view.address(); };
std::uintptr_t end_of(const Rows& view) { return view.address() + view.bytes(); }

// Whether the views are columns of one matrix, none of which is both written and shared. It
// reorders them.
bool are_columns_apart(std::span<Rows> views) {
  const std::uintptr_t origin = views[0].address();
  const std::int64_t stride = views[0].stride;
  if (stride == 0) return false;
  const auto start = [&](const Rows& view) {
    return static_cast<std::int64_t>((view.address() - origin) % stride);
  };
  std::ranges::sort(views, {}, start);
  std::int64_t used_until = 0;
  std::int64_t written_until = 0;
  for (const Rows& view : views) {
    const std::int64_t end = start(view) + view.row_bytes;
    if ((view.stride != stride && view.rows != 1) || end > stride) return false;
    if (start(view) < (view.written ? used_until : written_until)) return false;
    used_until = std::max(used_until, end);
    if (view.written) written_until = end;
  }
  return true;
}

// Takes views in order of address, each of which starts within an earlier one.
void require_cluster_apart(std::span<Rows> views) {
  if (views.size() == 1 || std::ranges::none_of(views, &Rows::written)) return;
  if (are_columns_apart(views)) return;
  std::ranges::sort(views, {}, start_of);
  for (auto a = views.begin(); a != views.end(); ++a) {
    for (auto b = a + 1; b != views.end() && b->address() < end_of(*a); ++b) require_apart(*a, *b);
  }
}

}  // namespace

WrittenViews::WrittenViews(std::span<Rows> views) : views_(views) {
  std::ranges::sort(views, {}, start_of);
  for (const Rows& view : views) longest_ = std::max(longest_, view.bytes());
}

bool WrittenViews::may_touch(const Rows& view) const {
  const auto later = std::ranges::lower_bound(views_, end_of(view), {}, start_of);
  return view.bytes() != 0 && later != views_.begin() &&
         later[-1].address() + longest_ > view.address();
}

void require_all_apart(std::span<Rows> views) {
  const auto last = std::partition(views.begin(), views.end(),
                                   [](const Rows& view) { return view.bytes() != 0; });
  std::ranges::sort(views.begin(), last, {}, start_of);
  for (auto next = views.begin(); next != last;) {
    const auto first = next++;
    for (std::uintptr_t end = end_of(*first); next != last && next->address() < end; ++next)
      end = std::max(end, end_of(*next));
    require_cluster_apart({first, next});
  }
}

}  // namespace bagjit
