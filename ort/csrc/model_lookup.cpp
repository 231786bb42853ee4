// ai.bagjit.ModelLookup: the features of a model file, which takes updates while sessions run.
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <mutex>
#include <shared_mutex>
#include <tuple>

#include "bagjit/model.hpp"
#include "operators.hpp"
#include "requests.hpp"

namespace bagjit::ort {
namespace {

// Nodes with equal openings share one model, so a session that starts later has every update.
struct Opening {
  std::string path;
  std::tuple<dev_t, ino_t, std::int64_t, std::int64_t> file;  // a new save is another file
  bool has_weights;
  std::int64_t memory_limit;

  bool operator==(const Opening&) const = default;
};

// Links are not followed, since one may lead elsewhere by the time of an update.
std::string absolute(const std::string& path) {
  return std::filesystem::absolute(path).lexically_normal();
}

class OpenModels {
 public:
  std::shared_ptr<PreparedModel> open(const std::string& path, bool has_weights,
                                      std::int64_t memory_limit) {
    struct stat file {};
    stat(path.c_str(), &file);  // if it fails, so does opening, with the reason
    const Opening opening{absolute(path),
                          {file.st_dev, file.st_ino, file.st_mtim.tv_sec, file.st_mtim.tv_nsec},
                          has_weights,
                          memory_limit};
    const std::scoped_lock lock(mutex_);
    std::erase_if(all_, [](const auto& entry) { return entry.second.expired(); });
    for (const auto& [own, held] : all_) {
      if (auto model = own == opening ? held.lock() : nullptr) return model;
    }
    Signature signature;
    if (has_weights) signature.sample_weights = Format::fp32;
    const ModelOptions options{.execution = session_threads(), .memory_limit = memory_limit};
    auto model = std::make_shared<PreparedModel>(path, signature, options);
    for (const auto& [own, held] : all_) {
      const auto other =
          own.path == opening.path && own.file == opening.file ? held.lock() : nullptr;
      if (other == nullptr || other->version() == model->version()) continue;
      refuse("this node would lack the updates that " + path +
             " has taken, since it needs a copy of its own for other weights or another "
             "memory_limit: save the whole model there again");
    }
    all_.emplace_back(opening, model);
    return model;
  }

  // No copy opens while this is held, so none misses an update unnoticed.
  std::shared_lock<std::shared_mutex> hold() { return std::shared_lock(mutex_); }

  // Call it while `hold` lasts.
  std::vector<std::shared_ptr<PreparedModel>> opened_from(const std::string& path) {
    const std::string wanted = absolute(path);
    std::vector<std::shared_ptr<PreparedModel>> found;
    for (const auto& [opening, held] : all_) {
      if (auto model = opening.path == wanted ? held.lock() : nullptr) found.push_back(model);
    }
    return found;
  }

 private:
  std::shared_mutex mutex_;
  std::vector<std::pair<Opening, std::weak_ptr<PreparedModel>>> all_;
};

OpenModels& open_models() {
  static auto* const all = new OpenModels;
  return *all;
}

// Features of equal width that have changed places would each read another's table.
void require_names(const Node& node, const std::string& path, const PreparedModel& model) {
  if (!node.has("names")) return;
  std::string names;
  for (const FeatureColumns& feature : model.features())
    names += (&feature == model.features().data() ? "" : "\n") + feature.name;
  std::string wanted = node.text("names");
  if (names == wanted) return;
  for (std::string* const list : {&names, &wanted}) std::ranges::replace(*list, '\n', ' ');
  refuse("the features of " + path + " are [" + names + "]: must be [" + wanted +
         "], the attribute names");
}

std::shared_ptr<PreparedModel> model_of(const Node& node, std::span<const Source> sources) {
  for (const char* const name : {"table", "format", "scale", "layout", "row_map", "pooling",
                                 "padding_idx", "masked", "empty", "wraps"}) {
    if (node.has(name))
      refuse(std::string("the attribute ") + name + " is for Lookup: a model file has its own");
  }
  const std::string path = node.text("path");
  if (path.empty()) refuse("the attribute path must name a model file");
  const bool has_weights =
      std::ranges::any_of(sources, [](const Source& source) { return source.weights != none; });
  auto model = open_models().open(path, has_weights, node.integer("memory_limit").value_or(0));
  Shape widths;
  for (const FeatureColumns& feature : model->features()) {
    if (feature.sequence) refuse(feature.name + " is a sequence, which needs an output of its own");
    const bool has_bags = sources[std::min(widths.size(), sources.size() - 1)].form != Form::each;
    if (feature.pooling == Pooling::none && has_bags)
      refuse("no feature of " + path + " pools, so each must have one index for each sample");
    widths.push_back(feature.width);
  }
  if (const Shape wanted = node.integers("width"); widths != wanted) {
    refuse("the features of " + path + " have the widths " + text_of(widths) + ": must have " +
           text_of(wanted) + ", the attribute width");
  }
  require_names(node, path, *model);
  for (std::size_t i = 0; i < sources.size() && i < widths.size(); ++i) {
    const auto own = sources.size() == 1 ? model->features() : model->features().subspan(i, 1);
    if (sources[i].weights == none || std::ranges::any_of(own, &FeatureColumns::weighted)) continue;
    refuse("the node has weights for " + own[0].name + ", which takes none in " + path);
  }
  return model;
}

class ModelLookup : public Operator {
 public:
  ModelLookup(const Node& node, std::vector<Source> sources)
      : model_(model_of(node, sources)),
        requests_(node, std::move(sources), std::ssize(model_->features()),
                  model_->output_width()) {}

  void run(const Run& run) const override {
    requests_.run(run, [&](const Request& request, std::span<const FeatureInput>,
                           const MutableMatrix& output) { model_->run(request, output); });
  }

 private:
  std::shared_ptr<PreparedModel> model_;
  Requests requests_;
};

}  // namespace

std::unique_ptr<Operator> make_model_lookup(const Node& node) {
  return std::make_unique<ModelLookup>(node, sources_of(node));
}

void update_models(const std::string& path, const std::string& update) {
  const auto lock = open_models().hold();
  const auto models = open_models().opened_from(path);
  if (models.empty()) refuse("no session has a node that names " + absolute(path));
  std::vector<Error> errors;
  for (const auto& model : models) {
    try {
      model->update(update);
    } catch (const Error& error) {
      errors.push_back(error);
    }
  }
  if (errors.empty()) return;
  if (errors.size() == models.size()) throw Error(errors[0]);
  refuse(std::to_string(errors.size()) + " of " + std::to_string(models.size()) +
             " open copies refused it, and the others took it: " + errors[0].what(),
         errors[0].code());
}

}  // namespace bagjit::ort
