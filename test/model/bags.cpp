#include "model/bags.hpp"

#include <set>

namespace bagjit::model {
namespace {

struct Member {
  std::int64_t position;
  std::int64_t index;
  double weight;
};

struct Bag {
  Feature feature{};
  std::int64_t output_row = 0;
  std::int64_t output_column = 0;
  std::vector<Member> members{};
  std::vector<Member> padding{};
  std::int64_t skipped = 0;
};

void add_member(Bag& bag, const Table& table, const Batch& batch, std::int64_t position) {
  const std::int64_t index = batch.indices[position];
  const bool weighted = !batch.weights.empty() && bag.feature.weighted;
  const Member member{position, index, weighted ? batch.weights[position] : 1};
  if (bag.feature.translated && (index == no_row || index == padding_row)) {
    if (index == no_row) bag.members.push_back(member);
  } else if (index < 0 || index >= table.rows()) {
    ++bag.skipped;
  } else {
    (index == bag.feature.padding_idx ? bag.padding : bag.members).push_back(member);
  }
}

std::int64_t output_rows(const Batch& batch) {
  return (std::ssize(batch.offsets) - 1) / std::ssize(batch.features);
}

std::vector<Bag> bags_of(const Tables& tables, const Batch& batch) {
  std::vector<Bag> bags;
  std::int64_t column = 0;
  for (const Feature& feature : batch.features) {
    for (std::int64_t row = 0; row < output_rows(batch); ++row) {
      Bag bag{.feature = feature, .output_row = row, .output_column = column};
      for (auto i = batch.offsets[bags.size()]; i < batch.offsets[bags.size() + 1]; ++i) {
        add_member(bag, tables[feature.table], batch, i);
      }
      bags.push_back(std::move(bag));
    }
    column += tables[feature.table].width;
  }
  return bags;
}

struct Element {
  Bounded scaled{};
  double bias = 0;
};

Element element(const Table& table, std::int64_t index, std::int64_t column) {
  const std::int64_t row = table.row_map ? (*table.row_map)[index] : index;
  if (row < 0) return {};
  return {table.values[row][column], table.bias.empty() ? 0 : table.bias[row]};
}

Bounded whole(const Table& table, std::int64_t index, std::int64_t column) {
  const auto [scaled, bias] = element(table, index, column);
  return table.bias.empty() ? scaled : rounded(scaled.value + bias);
}

const Member* winner(const Table& table, const Bag& bag, std::int64_t column) {
  const Member* best = nullptr;
  double highest = 0;
  for (const Member& member : bag.members) {
    const double value = whole(table, member.index, column).value;
    if (std::isnan(value)) return &member;
    if (best == nullptr || value > highest) {
      best = &member;
      highest = value;
    }
  }
  return best;
}

double count(const Bag& bag) { return static_cast<double>(bag.members.size()); }

Bounded pool(const Table& table, const Bag& bag, std::int64_t column) {
  if (bag.feature.pooling == Pooling::none && !bag.padding.empty()) {
    return whole(table, bag.padding[0].index, column);
  }
  if (bag.members.empty()) return {};
  if (bag.feature.pooling == Pooling::none || bag.feature.pooling == Pooling::max) {
    return whole(table, winner(table, bag, column)->index, column);
  }
  Bounded total;
  Bounded biases;
  for (const Member& member : bag.members) {
    const auto [scaled, bias] = element(table, member.index, column);
    total = total + scaled * member.weight;
    biases = biases + Bounded(bias) * member.weight;
  }
  if (!table.bias.empty()) total = total + biases;
  return bag.feature.pooling == Pooling::mean ? total / count(bag) : total;
}

Row bag_gradient(const Table& table, const Batch& batch, const Bag& bag) {
  const auto first = batch.grad_output[bag.output_row].begin() + bag.output_column;
  return {first, first + table.width};
}

// A row's gradient, summed in runs so that a row with very many hits keeps a tight bound.
class RowSum {
 public:
  void add(const Row& terms) {
    total_.resize(terms.size());
    run_.resize(terms.size());
    run_ = plus(std::move(run_), terms);
    if (++hits_ % run_length == 0) end_run();
  }

  Row finish(bool scale_by_frequency) {
    end_run();
    if (scale_by_frequency) {
      for (Bounded& value : total_) value = value * rounded(1 / static_cast<double>(hits_));
    }
    return total_;
  }

 private:
  static constexpr std::int64_t run_length = 512;

  void end_run() {
    total_ = plus(std::move(total_), run_);
    run_ = Row(run_.size());
  }

  Row total_;
  Row run_;
  std::int64_t hits_ = 0;
};

void scatter(const Table& table, const Bag& bag, const Row& gradient,
             std::map<std::int64_t, RowSum>& sums) {
  std::vector<const Member*> winners;
  if (bag.feature.pooling == Pooling::max) {
    for (std::int64_t c = 0; c < table.width; ++c) winners.push_back(winner(table, bag, c));
  }
  for (const Member& member : bag.members) {
    if (member.index == no_row) continue;
    Row terms = gradient;
    for (std::int64_t c = 0; c < table.width; ++c) {
      if (bag.feature.pooling == Pooling::sum) terms[c] = terms[c] * member.weight;
      if (bag.feature.pooling == Pooling::mean) terms[c] = terms[c] / count(bag);
      if (bag.feature.pooling == Pooling::max && winners[c] != &member) terms[c] = {};
    }
    sums[member.index].add(terms);
  }
}

double p_norm(const Row& row, double p) {
  double total = 0;
  for (const Bounded& x : row) {
    total =
        std::isinf(p) ? std::max(total, std::abs(x.value)) : total + std::pow(std::abs(x.value), p);
  }
  return std::isinf(p) ? total : std::pow(total, 1 / p);
}

}  // namespace

std::int64_t Table::rows() const { return row_map ? std::ssize(*row_map) : std::ssize(values); }

std::int64_t output_width(const Tables& tables, const std::vector<Feature>& features) {
  std::int64_t width = 0;
  for (const Feature& feature : features) width += tables[feature.table].width;
  return width;
}

Pooled forward(const Tables& tables, const Batch& batch) {
  const std::int64_t width = output_width(tables, batch.features);
  Pooled pooled{.output = zeros(output_rows(batch), width)};
  pooled.winners.resize(output_rows(batch) * width);
  for (const Bag& bag : bags_of(tables, batch)) {
    const Table& table = tables[bag.feature.table];
    pooled.skipped += bag.skipped;
    for (std::int64_t c = 0; c < table.width; ++c) {
      pooled.output[bag.output_row][bag.output_column + c] = pool(table, bag, c);
      if (bag.feature.pooling != Pooling::max) continue;
      const Member* best = winner(table, bag, c);
      pooled.winners[bag.output_row * width + bag.output_column + c] =
          best == nullptr ? -1 : static_cast<std::int32_t>(best->index);
    }
  }
  return pooled;
}

std::vector<RowGradients> backward(const Tables& tables, const std::vector<Batch>& batches,
                                   const GradientOptions& options) {
  std::vector<std::map<std::int64_t, RowSum>> sums(tables.size());
  for (const Batch& batch : batches) {
    for (const Bag& bag : bags_of(tables, batch)) {
      const Table& table = tables[bag.feature.table];
      Row gradient = bag_gradient(table, batch, bag);
      if (options.clip) {
        for (Bounded& g : gradient) g = rounded(std::clamp(g.value, -*options.clip, *options.clip));
      }
      scatter(table, bag, gradient, sums[bag.feature.table]);
    }
  }
  std::vector<RowGradients> gradients(tables.size());
  for (std::size_t t = 0; t < tables.size(); ++t) {
    for (auto& [row, total] : sums[t]) gradients[t][row] = total.finish(options.scale_by_frequency);
  }
  return gradients;
}

Row scores(const Tables& tables, const Batch& batch) {
  Row all(batch.indices.size());
  for (const Bag& bag : bags_of(tables, batch)) {
    if (bag.feature.pooling != Pooling::sum || !bag.feature.weighted) continue;
    const Table& table = tables[bag.feature.table];
    const Row query = bag_gradient(table, batch, bag);
    for (const Member& member : bag.members) {
      if (member.index == no_row) continue;
      const std::int64_t row = table.row_map ? (*table.row_map)[member.index] : member.index;
      if (row < 0) continue;
      Bounded& score = all[member.position] = sum(products(table.values[row], query));
      if (!table.bias.empty()) score = score + table.bias[row] * sum(query);
    }
  }
  return all;
}

Grid renorm(const Tables& tables, const Batch& batch, double max_norm, double p) {
  std::set<std::int64_t> rows;
  for (const Bag& bag : bags_of(tables, batch)) {
    for (const Member& member : bag.members) rows.insert(member.index);
    for (const Member& member : bag.padding) rows.insert(member.index);
  }
  rows.erase(no_row);
  Grid values = tables[0].values;
  for (const std::int64_t row : rows) {
    const double norm = p_norm(values[row], p);
    if (norm <= max_norm) continue;
    const double error = roundings(values[row]) * fp32_unit * norm;
    const Bounded factor = max_norm / rounded(norm + 1e-7, error);
    for (Bounded& x : values[row]) x = x * factor;
  }
  return values;
}

}  // namespace bagjit::model
