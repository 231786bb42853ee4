// The two operators. Any number of threads may run one at once.
#pragma once

#include <memory>

#include "runtime.hpp"

namespace bagjit::ort {

class Operator {
 public:
  virtual ~Operator() = default;
  virtual void run(const Run& run) const = 0;
};

// Its tables are the graph's initializers.
std::unique_ptr<Operator> make_lookup(const Node& node);

// Its tables are in a model file.
std::unique_ptr<Operator> make_model_lookup(const Node& node);

// Gives a delta or a whole model to the nodes that have opened the file at `path`.
void update_models(const std::string& path, const std::string& update);

}  // namespace bagjit::ort
