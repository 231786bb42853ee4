// JSON that is safe to drop when memory runs out.
//
// nlohmann's destructor allocates for any array or object that is not empty, and so ends the
// process if it cannot. Every such value must therefore lie in a JsonTree, and be filled in place.
#pragma once

#include <functional>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace bagjit::files {

using Json = nlohmann::json;

// Empties an array or an object from its leaves up, which allocates nothing.
void dismantle(Json& value) noexcept;

struct JsonTree {
  JsonTree() = default;
  JsonTree(const JsonTree&) = delete;
  ~JsonTree() { dismantle(root); }

  // Calls watch(depth, event, the key or the value) at each step. It must throw at a depth that is
  // too great, and may dismantle what has ended. Throws FormatError, which starts with `name`.
  using Watch = std::function<void(int, Json::parse_event_t, Json&)>;
  void parse(std::string_view text, const std::string& name, const Watch& watch);

  Json root = Json::object();
};

}  // namespace bagjit::files
