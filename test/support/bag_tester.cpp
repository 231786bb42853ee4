#include "support/bag_tester.hpp"

#include "support/check.hpp"
#include "support/requests.hpp"
#include "support/training.hpp"

namespace bagjit::test {
namespace {

// Any fp64 array that a call touches makes the whole call fp64.
Tolerance tolerance_of(const WorkloadSpec& spec) {
  bool fp64 = spec.output == Format::fp64 || spec.sample_weights == Format::fp64;
  for (const TableSpec& table : spec.tables) fp64 = fp64 || table.format == Format::fp64;
  return {.fp64 = fp64};
}

void check_skipped(Report report, std::int64_t expected) {
  require(report.skipped == expected, report.skipped, " indices were skipped, not ", expected);
}

void check_winners(const Buffer& actual, const model::Pooled& expected) {
  actual.check_margins();
  const std::span winners = actual.as<const std::int32_t>();
  for (std::size_t i = 0; i < winners.size(); ++i) {
    const std::optional<std::int32_t> right = expected.winners[i];
    require(right ? winners[i] == *right : is_untouched(std::as_bytes(winners.subspan(i, 1))),
            "winners[", i, "] is ", winners[i], ", not ", right.value_or(-2), " (-2: untouched)");
  }
}

using Forward = std::function<Report(const MutableMatrix&, const ForwardOptions&)>;

// The output, once the report and the winners have proved right.
Array output_of(const Workload& work, bool with_winners, const Forward& call) {
  const model::Pooled& expected = work.pooled[0];
  const Layout layout = work.spec.layout;
  Array output(work.spec.output, work.spec.bags, work.batches[0].grad_output.width, layout);
  const Buffer winners(with_winners ? 4 * std::ssize(expected.winners) : 0,
                       Buffer::aligned(layout.placement));
  ForwardOptions options;
  if (with_winners) options.winners = winners.as<std::int32_t>();
  check_skipped(call(output.matrix(), options), expected.skipped);
  check_winners(winners, expected);
  output.check_margins();
  return output;
}

void check_pooled(const Workload& work, bool with_winners, const Executions& executions,
                  Routes routes) {
  const Lookups& lookups = work.batches[0].lookups;
  const Signature signature = signature_of(lookups, work.spec.output, with_winners);
  const FeatureArrays arrays(work.model_batches[0], signature, work.spec.layout.placement,
                             work.spec.seed);
  const Arrays result = same_bits_on(executions, [&](Execution execution) {
    const Array output = output_of(work, with_winners, [&](const auto& to, const auto& options) {
      return forward(work.tables, lookups, to, options, execution);
    });
    if (routes == Routes::one_call) return Arrays{output};
    execution.workspace = nullptr;
    const PreparedForward prepared(work.tables, features_of(lookups), signature, execution);
    for (const Request& request : {flat_request(lookups), arrays.request()}) {
      in_context(request.by_feature.empty() ? "prepared, flat" : "prepared, by feature", [&] {
        output_of(work, with_winners, [&](const auto& to, const auto& options) {
          return prepared.run(request, to, options);
        }).check_same_bits(output);
      });
    }
    return Arrays{output};
  });
  result[0].check_close(work.pooled[0].output, tolerance_of(work.spec));
}

std::vector<model::RowGradients> gradients_of(const Workload& work,
                                              const BackwardOptions& options) {
  return model::backward(work.model_tables, work.model_batches,
                         {.scale_by_frequency = options.scale_grad_by_freq});
}

void check_rows(const SparseGradient& actual, const model::RowGradients& expected) {
  require(actual.count == std::ssize(expected), actual.count, " rows, not ", expected.size());
  std::size_t i = 0;
  for (const auto& [row, values] : expected) {
    require(actual.rows[i] == row, "rows[", i, "] is ", actual.rows[i], ", not ", row);
    ++i;
  }
}

void check_sparse(const Workload& work, const BackwardOptions& options,
                  const Executions& executions) {
  const std::vector<model::RowGradients> expected = gradients_of(work, options);
  std::int64_t lookups = 0;
  for (const Batch& batch : work.batches) lookups += batch.lookups.indices.size;
  const Arrays result = same_bits_on(executions, [&](const Execution& execution) {
    Arrays values;
    std::vector<Buffer> rows;
    std::vector<SparseGradient> gradients;
    for (const Array& table : work.arrays) {
      const std::int64_t room = std::min(lookups, table.rows());
      values.emplace_back(table.format(), room, table.width(), work.spec.layout);
      rows.emplace_back(8 * room, Buffer::aligned(work.spec.layout.placement));
      gradients.push_back({.table_rows = table.rows(),
                           .rows = rows.back().as<std::int64_t>(),
                           .values = values.back().matrix(),
                           .count = -1});
    }
    check_skipped(sparse_backward(gradients, work.batches, options, execution), work.skipped);
    for (std::size_t t = 0; t < rows.size(); ++t) {
      rows[t].check_margins();
      check_rows(gradients[t], expected[t]);
    }
    return values;
  });
  for (std::size_t t = 0; t < result.size(); ++t) {
    model::Grid values;
    for (const auto& [row, gradient] : expected[t]) values.push_back(gradient);
    result[t].check_close(values, tolerance_of(work.spec));
  }
}

}  // namespace

void check_forward(const Workload& workload, const Executions& executions, Routes routes) {
  check_pooled(workload, false, executions, routes);
  if (!workload.batches[0].winners.empty()) check_pooled(workload, true, executions, routes);
}

// The tables' own values stand in for an existing gradient.
void check_backward(const Workload& workload, const BackwardOptions& options,
                    const Executions& executions) {
  const Arrays result = same_bits_on(executions, [&](const Execution& execution) {
    Arrays gradients;
    std::vector<MutableMatrix> views;
    for (const Array& table : workload.arrays) {
      views.push_back(gradients.emplace_back(table.clone()).matrix());
    }
    check_skipped(backward(views, workload.batches, options, execution), workload.skipped);
    return gradients;
  });
  const std::vector<model::RowGradients> gradients = gradients_of(workload, options);
  for (std::size_t t = 0; t < result.size(); ++t) {
    model::Grid expected = options.accumulate ? workload.model_tables[t].values
                                              : model::zeros(result[t].rows(), result[t].width());
    for (const auto& [row, gradient] : gradients[t]) {
      expected[row] = model::plus(expected[row], gradient);
    }
    in_context(text("table ", t),
               [&] { result[t].check_close(expected, tolerance_of(workload.spec)); });
  }
}

void BagTester::check(const std::string& operation,
                      const std::function<void(Workload&, const Executions&)>& body) const {
  in_context(text(operation, ", ", describe(spec_)), [&] {
    Workload workload(spec_);
    body(workload, executions_.empty() ? every_execution() : executions_);
  });
}

void BagTester::check_forward(Routes routes) const {
  check("forward", [&](const Workload& work, const Executions& executions) {
    test::check_forward(work, executions, routes);
  });
}

void BagTester::check_renorm(const RenormOptions& options) const {
  const std::string operation = text("renorm to ", options.max_norm, ", p ", options.norm_type);
  check(operation, [&](const Workload& work, const Executions& executions) {
    const Arrays result = same_bits_on(executions, [&](const Execution& execution) {
      const Array table = work.arrays[0].clone();
      check_skipped(renorm(table.matrix(), work.batches[0].lookups, options, execution),
                    work.pooled[0].skipped);
      return Arrays{table};
    });
    result[0].check_close(model::renorm(work.model_tables, work.model_batches[0], options.max_norm,
                                        options.norm_type),
                          {.fp64 = result[0].format() == Format::fp64});
  });
}

void BagTester::check_backward(const BackwardOptions& options) const {
  check(text("backward, accumulate ", options.accumulate, ", by frequency ",
             options.scale_grad_by_freq),
        [&](const Workload& work, const Executions& executions) {
          test::check_backward(work, options, executions);
        });
}

void BagTester::check_sparse_backward(const BackwardOptions& options) const {
  check(text("sparse backward, by frequency ", options.scale_grad_by_freq),
        [&](const Workload& work, const Executions& executions) {
          check_sparse(work, options, executions);
        });
}

void BagTester::check_sample_weights_backward() const {
  check("sample weights backward", [&](const Workload& work, const Executions& executions) {
    std::vector<Matrix> tables;
    for (const Table& table : work.tables) tables.push_back(table.weight);
    const Batch& batch = work.batches[0];
    const Arrays result = same_bits_on(executions, [&](const Execution& execution) {
      const Array gradient(batch.lookups.sample_weights.format, 1, batch.lookups.indices.size,
                           {spec_.layout.placement});
      check_skipped(sample_weights_backward(tables, batch, gradient.vector(), execution),
                    work.pooled[0].skipped);
      return Arrays{gradient};
    });
    result[0].check_close({model::scores(work.model_tables, work.model_batches[0])},
                          tolerance_of(spec_));
  });
}

void BagTester::check_scores() const {
  check("scores", [&](const Workload& work, const Executions& executions) {
    const Table& table = work.tables[0];
    const Lookups& lookups = work.batches[0].lookups;
    const Matrix& queries = work.batches[0].grad_output;
    // Every row, for a few queries, is the same as bags that list them all.
    model::Batch listed{
        .offsets = {0}, .features = {{}}, .grad_output = work.model_batches[0].grad_output};
    const Matrix few(queries.data, queries.format,
                     std::min<std::int64_t>(queries.rows, 1 + spec_.seed % 3), queries.width,
                     queries.stride_bytes);
    const std::int64_t rows = work.model_tables[0].rows();
    for (std::int64_t i = 0; i < few.rows * rows; ++i) listed.indices.push_back(i % rows);
    for (std::int64_t bag = 1; bag <= few.rows; ++bag) listed.offsets.push_back(bag * rows);

    const Arrays result = same_bits_on(executions, [&](const Execution& execution) {
      const Array some(spec_.output, 1, lookups.indices.size, {spec_.layout.placement});
      const Array all(spec_.output, few.rows, rows, spec_.layout);
      check_skipped(score(table, lookups, queries, some.vector(), execution),
                    work.pooled[0].skipped);
      score_all(table, few, all.matrix(), execution);
      if (&execution != &executions.back() || lookups.translated) return Arrays{some, all};
      const PreparedScores prepared(table, signature_of(lookups, spec_.output), lookups.padding_idx,
                                    {.threads = 1, .isa = execution.isa});
      const Array some_again(spec_.output, 1, some.width()),
          all_again(spec_.output, few.rows, rows);
      check_skipped(prepared.run(lookups.indices, lookups.bags, queries, some_again.vector()),
                    work.pooled[0].skipped);
      prepared.run_all(few, all_again.matrix());
      some_again.check_same_bits(some);
      all_again.check_same_bits(all);
      return Arrays{some, all};
    });
    result[0].check_close({model::scores(work.model_tables, work.model_batches[0])},
                          tolerance_of(spec_));
    const model::Row flat = model::scores(work.model_tables, listed);
    model::Grid by_query;
    for (auto row = flat.begin(); row != flat.end(); row += rows)
      by_query.emplace_back(row, row + rows);
    result[1].check_close(by_query, tolerance_of(spec_));
  });
}

void BagTester::check_training(const Optimizer& optimizer, int steps) const {
  check(describe(optimizer), [&](Workload& work, const Executions& executions) {
    test::check_training(work, optimizer, steps, executions);
  });
}

}  // namespace bagjit::test
