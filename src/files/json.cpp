#include "files/json.hpp"

#include "files/file_errors.hpp"

namespace bagjit::files {
namespace {

using Event = Json::parse_event_t;

// Takes the events of nlohmann's SAX parser.
class Builder {
 public:
  Builder(Json& root, const std::string& name, const JsonTree::Watch& watch)
      : next_(&root), name_(name), watch_(watch) {}

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(std::int64_t value) { return add(value); }
  bool number_unsigned(std::uint64_t value) { return add(value); }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool string(std::string& value) { return add(std::move(value)); }
  static bool binary(Json::binary_t& /*value*/) { return false; }  // JSON text has none

  bool start_object(std::size_t /*size*/) { return open(Event::object_start, Json::object()); }
  bool start_array(std::size_t /*size*/) { return open(Event::array_start, Json::array()); }
  bool end_object() { return close(Event::object_end); }
  bool end_array() { return close(Event::array_end); }

  bool key(std::string& key) {
    Json shown = key;
    tell(Event::key, shown);
    next_ = &(*open_.back())[key];
    dismantle(*next_);  // if the key is repeated
    return true;
  }

  bool parse_error(std::size_t byte, const std::string& /*token*/, const Json::exception& error) {
    if (dynamic_cast<const Json::out_of_range*>(&error) != nullptr)
      throw FormatError(name_ + " holds a number that is out of range");
    throw FormatError(name_ + " is not valid JSON at its byte " + std::to_string(byte));
  }

 private:
  void tell(Event event, Json& item) { watch_(static_cast<int>(open_.size()), event, item); }

  Json& place(Event event, Json value) {
    const bool in_array = !open_.empty() && open_.back()->is_array();
    Json& placed = in_array ? open_.back()->emplace_back() : *next_;
    placed = std::move(value);
    tell(event, placed);
    return placed;
  }

  bool add(Json value) {
    place(Event::value, std::move(value));
    return true;
  }

  bool open(Event event, Json empty) {
    open_.push_back(&place(event, std::move(empty)));
    return true;
  }

  bool close(Event event) {
    Json& ended = *open_.back();
    open_.pop_back();
    tell(event, ended);
    return true;
  }

  std::vector<Json*> open_;
  Json* next_;  // where the next value goes, unless that is in an array
  const std::string& name_;
  const JsonTree::Watch& watch_;
};

}  // namespace

void dismantle(Json& value) noexcept {
  if (!value.is_structured()) return;
  for (Json& item : value) dismantle(item);
  value.clear();
}

void JsonTree::parse(std::string_view text, const std::string& name, const Watch& watch) {
  Builder builder(root, name, watch);
  Json::sax_parse(text.begin(), text.end(), &builder);
}

}  // namespace bagjit::files
