#include <gtest/gtest.h>

#include "support/examples.hpp"
#include "support/norm_tester.hpp"

namespace bagjit::test {
namespace {

constexpr std::array kinds{NormKind::layer, NormKind::rms};

TEST(Norm, RandomCasesMatchTheModel) {
  for (int seed = 0; seed < case_count(160); ++seed) {
    check_norm(NormCase::random(seed), every_execution());
  }
}

TEST(Norm, EveryTailAndWideRowsOfEveryFormat) {
  Ints widths{768, 1023, 4096, 4097, 16'383, 16'384};
  for (int width = 1; width <= 66; ++width) widths.push_back(width);
  for (const Format format : float_formats) {
    for (const std::int64_t width : widths) {
      for (const NormKind kind : kinds) {
        check_norm({0, kind, 2, width, format, format, format, format}, every_isa());
      }
    }
  }
}

TEST(Norm, ConstantRowsAndALargeMeanMatchTheModel) {
  for (const Format format : float_formats) {
    for (const std::int64_t width : {1, 7, 100, 768, 16'384}) {
      for (const NormKind kind : kinds) {
        NormCase spec{.kind = kind, .rows = 2, .width = width, .input = format};
        for (const auto& [centre, spread] : {std::pair{0.0, 0.0}, {0.7, 0.0}, {1000.0, 1.0}}) {
          spec.centre = centre;
          spec.spread = spread;
          check_norm(spec, every_isa());
        }
      }
    }
  }
}

TEST(Norm, AConstantRowGivesExactlyTheBias) {
  for (const std::int64_t width : {1, 3, 37, 768, 16'384}) {
    const Array input = uniform_rows(Format::fp32, {0, 0.7, -1000.1, 3e7}, width);
    const std::vector<float> bias(width, 0.5);
    EXPECT_EQ(result_of(input,
                        [&](const MutableMatrix& output, const Execution& execution) {
                          norm_forward(input.matrix(), {.bias = bias}, output, execution);
                        }),
              Values(4, 0.5))
        << "width " << width;
  }
}

TEST(Norm, IsRightUpToItsLimitAndNanPastIt) {
  for (const Execution& execution : every_isa()) {
    const auto normalized = [&](NormKind kind, float unit) {
      const std::array<float, 4> row{unit, -unit, 3 * unit, 0};
      std::array<float, 4> output{};
      norm_forward({row.data(), 1, 4}, {kind}, {output.data(), 1, 4}, execution);
      return output;
    };
    EXPECT_NEAR(normalized(NormKind::layer, 1e18F)[2], 1.521, 1e-3);
    EXPECT_NEAR(normalized(NormKind::rms, 1e18F)[2], 1.809, 1e-3);
    for (const NormKind kind : kinds) {
      for (const float unit : {1e19F, 1e20F, 1e30F}) {
        for (const float x : normalized(kind, unit)) EXPECT_TRUE(std::isnan(x)) << unit;
      }
    }
  }
}

// The mean of squares minus the square of the mean would be off by several percent here.
TEST(Norm, TheVarianceSurvivesAMeanOfAThousandTimesTheSpread) {
  Random random(0);
  for (const std::int64_t width : {37, 768, 16'384}) {
    std::vector<float> row(width);
    for (float& x : row) x = static_cast<float>(1000 + random.uniform());
    for (const Execution& execution : every_isa()) {
      std::vector<float> output(width);
      norm_forward({row.data(), 1, width}, {.eps = 0}, {output.data(), 1, width}, execution);
      const model::Row values(output.begin(), output.end());
      EXPECT_NEAR(model::mean(values).value, 0, 2e-4);
      EXPECT_NEAR(model::mean(model::products(values, values)).value, 1, 1e-5);
    }
  }
}

TEST(Norm, WorksInPlace) {
  Random random(0);
  const Array input(Format::bf16, random_values(random, 5, 700), 700);
  for (const Execution& execution : every_isa()) {
    const Array apart(Format::bf16, 5, 700);
    const Array in_place = input.clone();
    norm_forward(input.matrix(), {}, apart.matrix(), execution);
    norm_forward(in_place.matrix(), {}, in_place.matrix(), execution);
    in_place.check_same_bits(apart);
  }
}

TEST(Norm, BadArgumentsAreNamed) {
  const Array input = powers_of_two();
  const Array output(Format::fp32, 5, example_width);
  const std::vector<float> narrow(example_width - 1);
  const auto check = [&](const char* phrase, const Array& in, const Norm& norm) {
    check_refused(ErrorCode::invalid_argument, {phrase},
                  [&] { norm_forward(in.matrix(), norm, output.matrix()); });
  };
  check("weight", input, {.weight = narrow});
  check("bias", input, {.bias = narrow});
  check("eps", input, {.eps = -1});
  check("fp64", powers_of_two(Format::fp64), {});
  check("output", uniform_rows(Format::fp32, {1}), {});
}

TEST(InputBlock, RandomCasesMatchTheModel) {
  for (int seed = 0; seed < case_count(120); ++seed) {
    check_input_block(NormCase::random(seed + 1000), 1 + seed % 3, seed % 4 != 0,
                      every_execution());
  }
}

TEST(InputBlock, WideRows) {
  for (const std::int64_t width : {768, 4097, 16'384}) {
    check_input_block({.width = width, .input = Format::bf16, .output = Format::bf16}, 3, true,
                      every_isa());
  }
}

TEST(InputBlock, RoundsOnce) {
  const Array table = uniform_rows(Format::bf16, {1, 0x1p-8});
  const Ints large{0};
  const Ints small{1};
  const std::vector<Embedding> embeddings{
      {table.matrix(), large}, {table.matrix(), small}, {table.matrix(), small}};
  EXPECT_EQ(result_of(Array(Format::bf16, 1, example_width),
                      [&](const MutableMatrix& output, const Execution& execution) {
                        input_block_forward({embeddings}, output, execution);
                      }),
            Values{1 + 0x1p-7});
}

TEST(InputBlock, ABadIndexIsNamedAndChangesNoGradient) {
  const Array table = powers_of_two().seal();
  const Ints good{0, 1};
  const Ints bad{0, 5};
  const std::vector<Embedding> embeddings{{table.matrix(), good}, {table.matrix(), bad}};
  const InputBlock block{embeddings, Norm{}};
  const Array grad_output = uniform_rows(Format::fp32, {1, 1});
  const Array output(Format::fp32, 2, example_width);
  const Arrays sealed{powers_of_two().seal(), powers_of_two().seal(),
                      uniform_rows(Format::fp32, {0}).seal()};
  const std::vector tables{sealed[0].matrix(), sealed[1].matrix()};
  for (const Execution& execution : every_execution()) {
    check_refused(ErrorCode::bad_index, {"embeddings[1]", "indices[1] = 5"},
                  [&] { input_block_forward(block, output.matrix(), execution); });
    check_refused(ErrorCode::bad_index, {"embeddings[1]", "indices[1] = 5"}, [&] {
      input_block_backward(block, grad_output.matrix(),
                           {output.matrix(), tables, true, {{}, sealed[2].vector(), true}},
                           execution);
    });
  }
}

}  // namespace
}  // namespace bagjit::test
