#include "support/families.hpp"

#include "bagjit/bagjit.hpp"
#include "support/bag_tester.hpp"
#include "support/check.hpp"
#include "support/conversions.hpp"
#include "support/norm_tester.hpp"
#include "support/quantizing.hpp"
#include "support/training.hpp"

namespace bagjit::test {
namespace {

using Families = std::vector<Family>;

// Three rows, so that the first and the last are both looked up.
Family bag_family(std::string name, const std::function<void(BagTester&)>& check) {
  return {std::move(name), [check](const Variant& variant, const Executions& executions) {
            BagTester tester(variant.width);
            tester.table({.rows = 3, .width = variant.width, .format = variant.format})
                .bags(5, 5)
                .indices(index_types.at(variant.width % 3))
                .output(variant.format)
                .layout({variant.placement})
                .on(executions);
            check(tester);
          }};
}

// Each pooling, plain and then with the options that add branches to its loop.
void for_each_lookup(BagTester& tester, const std::function<void()>& check) {
  for (const Pooling pooling : poolings) {
    tester.pooling(pooling).weights({}).padding({}).bad_indices(false);
    check();
    if (pooling == Pooling::sum) tester.weights(tester.spec().output);
    tester.padding(1).bad_indices();
    check();
  }
}

BagTester& with_table(BagTester& tester, Format format, bool pruned) {
  return tester.table({3, tester.spec().tables[0].width, format, pruned});
}

// Weights by position give the bits of the same weights by lookup, with every option that takes a
// register.
void check_position_weights(const Variant& variant, const Executions& executions) {
  const Layout layout{variant.placement};
  const std::vector<std::int32_t> indices{2, 0, 1, 7, 2, 3}, offsets{0, 3, 3, 4, 6},
      map{2, 1, 0, -1};
  const Array by_position(variant.format, {{0.5, -3, 7}}, 3, layout);
  const Array by_lookup(variant.format, {{0.5, -3, 7, 0.5, 0.5, -3}}, 6, layout);
  Random random(variant.width);
  const Array rows(variant.format, random_values(random, 3, variant.width), variant.width, layout);
  const Array codes(variant.width % 2 == 0 ? Format::int4 : Format::int8, 3, variant.width, layout);
  quantize(rows.matrix(), codes.matrix());
  for (const Array* table : {&rows, &codes}) {
    const auto pooled = [&](const Array& weights, const Execution& execution) {
      const Array output(variant.format, 4, variant.width, layout);
      forward({table->matrix(), map},
              {.indices = indices,
               .bags = Bags::offsets(offsets),
               .sample_weights = weights.vector(),
               .padding_idx = 1,
               .skip_bad_indices = true,
               .weights_by_position = &weights == &by_position},
              output.matrix(), {}, execution);
      return output;
    };
    for (Execution execution : executions) {
      const Array expected = pooled(by_lookup, execution);
      pooled(by_position, execution).check_same_bits(expected);
      execution.prefetch = Prefetch{.distance = 2};
      pooled(by_position, execution).check_same_bits(expected);
    }
  }
}

// With `whole_values`, a bag of one int8 row has the bits of that row, in every shape of bags.
void check_whole_values(const Variant& variant, const Executions& executions) {
  const Layout layout{variant.placement};
  Random random(variant.width);
  const Array rows(Format::fp32, random_values(random, 3, variant.width), variant.width, layout);
  const Array codes(Format::int8, 3, variant.width, layout);
  quantize(rows.matrix(), codes.matrix());
  const Array values(Format::fp32, 3, variant.width, layout);
  dequantize(codes.matrix(), values.matrix());
  const Feature feature{.whole_values = true};
  for (const auto& [bags, step] : {std::pair(20, 1), {6, 2}, {34, 2}}) {
    std::vector<std::int32_t> indices, lengths(bags);
    model::Grid expected(bags, model::Grid::value_type(variant.width, 0.0));
    for (int bag = 0; bag < bags; bag += step) {
      lengths[bag] = 1;
      indices.push_back(bag % 3);
      for (int c = 0; c < variant.width; ++c) expected[bag][c] = values.at(bag % 3, c);
    }
    const std::vector<float> ones(indices.size(), 1);
    for (const Execution& execution : executions) {
      for (const Vector& weights : {Vector{}, Vector(ones)}) {
        const Array output(Format::fp32, bags, variant.width, layout);
        forward(codes.matrix(),
                {.indices = indices,
                 .bags = Bags::lengths(lengths),
                 .sample_weights = weights,
                 .features = {&feature, 1}},
                output.matrix(), {}, execution);
        output.check_same_bits({Format::fp32, expected, variant.width});
      }
    }
  }
}

void add_lookups(Families& all) {
  all.push_back({"whole_values", check_whole_values});
  all.push_back({"position_weights", check_position_weights});
  all.push_back(bag_family("forward", [](BagTester& tester) {
    for_each_lookup(tester, [&] { tester.check_forward(); });
  }));
  all.push_back(bag_family("pruned", [](BagTester& tester) {
    with_table(tester, tester.spec().output, true);
    for_each_lookup(tester, [&] { tester.check_forward(); });
  }));
  all.push_back(bag_family("translated", [](BagTester& tester) {
    for_each_lookup(tester.translated(), [&] { tester.check_forward(Routes::one_call); });
    tester.pooling(Pooling::max).check_backward();
  }));
  all.push_back(bag_family("short_bags", [](BagTester& tester) {
    tester.features({{}, {.pooling = Pooling::mean}, {}});
    for (const std::int64_t bags : {1, 19}) {
      tester.bags(bags, 3).lengths(Lengths::ones).check_forward();
      tester.lengths(Lengths::one_odd).check_forward();
    }
    tester.form(Bags::Form::fixed).check_forward();
  }));
  all.push_back(bag_family("dealt_bags", [](BagTester& tester) {
    tester.bags(33, 4).lengths(Lengths::mostly_short);
    for_each_lookup(tester, [&] { tester.check_forward(Routes::one_call); });
  }));
  all.push_back(bag_family("lone_rows", [](BagTester& tester) {
    tester.table(
        {.rows = 200, .width = tester.spec().tables[0].width, .format = tester.spec().output});
    tester.form(Bags::Form::fixed).bags(12, 3).hot_share(0);
    for (const Pooling pooling : {Pooling::sum, Pooling::mean})
      tester.pooling(pooling).check_training({.rule = Rule::rowwise_adagrad}, 1);
    tester.pooling(Pooling::max).check_training({.rule = Rule::lamb}, 1);
  }));
  all.push_back(bag_family("renorm", [](BagTester& tester) {
    for (const double p : {1.0, 2.0, HUGE_VAL}) tester.check_renorm({0.4, p});
  }));
  all.push_back(bag_family("backward", [](BagTester& tester) {
    for_each_lookup(tester, [&] { tester.check_backward(); });
    tester.check_backward({.accumulate = true, .scale_grad_by_freq = true});
    tester.check_sparse_backward();
  }));
  all.push_back(bag_family("shared_table", [](BagTester& tester) {
    tester.features({{.pooling = Pooling::max}, {.pooling = Pooling::mean}, {}}).batches(2);
    tester.check_forward();
    tester.check_backward();
  }));
  all.push_back(bag_family("hot_row", [](BagTester& tester) {
    tester.form(Bags::Form::fixed).bags(2, 270).hot_share(1).check_backward();
    tester.check_training({.rule = Rule::rowwise_adagrad}, 1);
  }));
  all.push_back(bag_family("scores", [](BagTester& tester) {
    tester.bags(3, 11).check_scores();
    tester.padding(1).bad_indices();
    for (const Format format : {Format::int8, Format::int4_tbe, Format::fp8_e4m3})
      with_table(tester, format, format == Format::int4_tbe).check_scores();
  }));
  all.push_back(bag_family("sample_weights", [](BagTester& tester) {
    tester.weights(tester.spec().output).check_sample_weights_backward();
    tester.padding(1).bad_indices().check_sample_weights_backward();
  }));
}

void add_training(Families& all) {
  for (const Rule rule : rules) {
    all.push_back(bag_family(name(rule), [rule](BagTester& tester) {
      tester.check_training({.rule = rule}, 1);
      tester.pooling(Pooling::mean)
          .check_training({.rule = rule,
                           .weight_decay = 0.1,
                           .decay = rule == Rule::ftrl ? Decay::l2 : Decay::decoupled,
                           .clip = 0.5,
                           .max_row_norm = 1,
                           .rounding = Rounding::nearest,
                           .nesterov = rule == Rule::momentum_sgd,
                           .l1 = rule == Rule::ftrl ? 0.5 : 0},
                          1);
    }));
  }
  all.push_back({"low_halves", [](const Variant& v, const Executions& on) {
                   const WorkloadSpec spec{
                       .tables = {{3, v.width}}, .output = v.format, .layout = {v.placement}};
                   for (const Rule rule : {Rule::sgd, Rule::rowwise_adagrad, Rule::lamb})
                     check_split_training(spec, {.rule = rule}, 2, on);
                 }});
}

void add_quantized(Families& all) {
  for (const Format format : fp8_formats) {
    all.push_back(
        {text("codes_of_", name(format)), [format](const Variant& v, const Executions& on) {
           check_every_fp8_code(format, v.width, {v.placement}, on);
         }});
  }
  std::vector<Format> formats(quantized_formats.begin(), quantized_formats.end());
  formats.insert(formats.end(), fp8_formats.begin(), fp8_formats.end());
  for (const Format format : formats) {
    all.push_back(bag_family(name(format), [format](BagTester& tester) {
      for_each_lookup(
          tester, [&] { with_table(tester, format, tester.spec().bad_indices).check_forward(); });
    }));
    all.push_back(
        {text("quantize_", name(format)), [format](const Variant& v, const Executions& on) {
           Random random(v.width);
           const std::int64_t width = packable_width(format, v.width);
           const Layout layout{v.placement};
           const Array input(v.format, random_values(random, 2, width), width, layout);
           check_dequantize(check_quantize(input, format, layout, on), v.format, layout, on);
         }});
  }
}

NormCase norm_case(const Variant& v, NormKind kind) {
  NormCase spec{0, kind, 3, v.width, v.format, v.format, v.format};
  spec.accumulate = kind == NormKind::rms;
  spec.layout.placement = v.placement;
  return spec;
}

void add_rows(Families& all) {
  all.push_back({"convert", [](const Variant& v, const Executions& on) {
                   for (const Format to : float_formats) {
                     check_conversion(v.format, to, v.width, v.placement, on);
                   }
                 }});
  all.push_back({"norm", [](const Variant& v, const Executions& on) {
                   check_norm(norm_case(v, NormKind::layer), on);
                   check_norm(norm_case(v, NormKind::rms), on);
                 }});
  all.push_back({"input_block", [](const Variant& v, const Executions& on) {
                   check_input_block(norm_case(v, NormKind::layer), 3, true, on);
                   check_input_block(norm_case(v, NormKind::layer), 2, false, on);
                 }});
}

}  // namespace

const std::vector<Family>& families() {
  static const Families all = [] {
    Families list;
    add_lookups(list);
    add_training(list);
    add_quantized(list);
    add_rows(list);
    return list;
  }();
  return all;
}

}  // namespace bagjit::test
