#include "flags.hpp"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <filesystem>
#include <functional>

#include "bagjit/runtime.hpp"
#include "dlrm_v2.hpp"

namespace bagjit::cli {
namespace {

constexpr int usage_error = 2;
constexpr std::size_t max_runs = 10'000;

// One flag's values. A sweep runs every combination of them.
struct Axis {
  std::size_t size;
  std::function<void(Settings&, std::size_t)> apply;
};

struct Request {
  Settings base;
  std::vector<Axis> axes;
};

template <class Value>
struct Choices {
  std::vector<std::string> names;
  std::vector<Value> values;
};

// The C++ API's spelling, with underscores, is accepted too.
std::string hyphenated(std::string text) {
  std::replace(text.begin(), text.end(), '_', '-');
  return text;
}

template <class Enum, std::size_t Count>
Choices<Enum> by_library_name(const std::array<Enum, Count>& values) {
  Choices<Enum> choices{{}, {values.begin(), values.end()}};
  for (const Enum value : values) choices.names.push_back(hyphenated(name(value)));
  return choices;
}

template <class Enum, std::size_t Count>
Choices<Enum> in_order(const std::array<const char*, Count>& names) {
  Choices<Enum> choices{{names.begin(), names.end()}, {}};
  for (std::size_t i = 0; i < Count; ++i) choices.values.push_back(static_cast<Enum>(i));
  return choices;
}

void set_request_defaults(Settings& settings) {
  settings.repeats = 1000;
  settings.bags = 16;
  settings.distribution = Distribution::zipf;
  settings.dlrm_v2 = true;
  settings.max_rows = 100'000;
}

// Declares one command's flags. A `field` is a member of Settings, or a function that returns one.
class Flags {
 public:
  Flags(CLI::App& app, Request& request, Command command, const std::string& help)
      : app_(app.add_subcommand(name_in(command_names, command), help)),
        request_(&request),
        lists_(command != Command::tune) {
    app_->preparse_callback([&request, command](std::size_t) {
      request.base.command = command;
      if (command == Command::request || command == Command::model)
        set_request_defaults(request.base);
    });
  }

  [[nodiscard]] CLI::App& app() const { return *app_; }
  [[nodiscard]] Settings& base() const { return request_->base; }

  template <class Value, class Field>
  CLI::Option* choice(const std::string& flag, Field field, const Choices<Value>& choices,
                      const std::string& help) const {
    const auto set = [=](Settings& settings, const std::string& text) {
      const auto found = std::find(choices.names.begin(), choices.names.end(), text);
      std::invoke(field, settings) = choices.values.at(found - choices.names.begin());
    };
    return axis<std::string>(flag, set, help)->transform(CLI::IsMember(choices.names, hyphenated));
  }

  template <class Integer, class Field>
  CLI::Option* count(const std::string& flag, Field field, Integer least, Integer most,
                     const std::string& help) const {
    const auto set = [=](Settings& settings, Integer value) { settings.*field = value; };
    return axis<Integer>(flag, set, help)->check(CLI::Range(least, most).description(""));
  }

  // Lets a flag that the report names take a list.
  CLI::Option* list(CLI::Option* option) const {
    if (!lists_) return option;
    return option->expected(1, -1)->delimiter(',');
  }

 private:
  template <class Value>
  CLI::Option* axis(const std::string& flag,
                    const std::function<void(Settings&, const Value&)>& set,
                    const std::string& help) const {
    const auto add = [request = request_, set](const std::vector<Value>& values) {
      request->axes.push_back(
          {values.size(), [=](Settings& settings, std::size_t i) { set(settings, values[i]); }});
    };
    return app_->add_option_function<std::vector<Value>>(flag, add, help)->expected(1);
  }

  CLI::App* app_;
  Request* request_;
  bool lists_;
};

// An unset shell variable must not turn into "no file".
std::string refuse_empty(const std::string& text) {
  return text.empty() ? "needs a file name" : "";
}

void add_table_flags(const Flags& flags) {
  flags.list(flags.count<std::int64_t>("--width", &Settings::width, 0, max_width,
                                       "Values in a row (128; 768 for norm and input-block)"));
  flags.list(flags.choice("--dtype", &Settings::dtype, by_library_name(float_formats),
                          "The table's type (the file's, or bf16)"));
}

void add_run_flags(const Flags& flags) {
  CLI::App& app = flags.app();
  app.add_option("--input", flags.base().input,
                 "A safetensors file; without one, a seeded workload")
      ->check(refuse_empty)
      ->type_name("FILE");
  app.add_option("--seed", flags.base().seed, "Seeds all that is generated or random (0)");
  flags.list(flags.choice("--isa", &Settings::isa,
                          by_library_name(std::array{Isa::portable, Isa::avx2, Isa::avx512}),
                          "The instruction set (the host's best)"));
  flags.list(flags.count("--threads", &Settings::threads, 1, 1024, "Threads (1)"));
  flags.count("--repeats", &Settings::repeats, 1, 10'000'000,
              "Timed calls, whose median is reported (20; 1,000 for request and model)");
  app.add_flag("--json", flags.base().json, "Print JSON instead of a table");
}

void add_result_flags(const Flags& flags) {
  flags.app()
      .add_option("--output", flags.base().output, "Save the result as a safetensors file")
      ->check(refuse_empty)
      ->type_name("FILE");
  flags.app().add_flag("--check", flags.base().check,
                       "Fail unless the portable kernels give the same bits");
}

void add_out_dtype(const Flags& flags) {
  flags.list(flags.choice("--out-dtype", &Settings::out_dtype, by_library_name(float_formats),
                          "The result's type (the table's; fp32 for a quantized table)"));
}

void add_format(const Flags& flags, const std::string& help) {
  flags.list(flags.choice("--format", &Settings::format, by_library_name(packed_formats), help));
}

CLI::Option* add_rows(const Flags& flags) {
  return flags.list(flags.count<std::int64_t>("--rows", &Settings::rows, 1, max_rows,
                                              "Rows of a generated table (100,000, or as many as "
                                              "the input's indices need)"));
}

void add_padding(const Flags& flags) {
  flags.app().add_option("--padding-idx", flags.base().padding_idx, "The padding row");
}

// The last three are the defaults that the help shows.
void add_lookup_flags(const Flags& flags, const std::string& bags, const std::string& length,
                      const std::string& distribution) {
  CLI::App& app = flags.app();
  flags.list(flags.choice("--mode", &Settings::mode, in_order<Pooling>(mode_names),
                          "How a bag is pooled (sum)"));
  add_padding(flags);
  app.add_flag("--skip-bad-indices", flags.base().skip_bad_indices,
               "Treat an index outside the table like padding");
  flags.list(flags.count<std::int64_t>("--bags", &Settings::bags, 0, max_lookups,
                                       "Bags for each table (" + bags + ")"));
  flags.list(flags.count<std::int64_t>("--bag-length", &Settings::bag_length, 0, max_lookups,
                                       "Lookups in a bag (" + length + ")"));
  flags.list(flags.choice("--distribution", &Settings::distribution,
                          in_order<Distribution>(distribution_names),
                          "Of the indices (" + distribution + ")"));
  app.add_flag("--weighted", flags.base().weighted, "Generate sample weights");
  app.get_option("--input")->excludes("--bags", "--bag-length", "--distribution", "--weighted");
}

void add_bag_flags(const Flags& flags) {
  add_lookup_flags(flags, "2,048", "20", "uniform");
  add_rows(flags);
  CLI::Option* preset = flags.choice("--preset", &Settings::dlrm_v2,
                                     Choices<bool>{{"dlrm-v2"}, {true}}, "MLPerf's 26 tables");
  preset->excludes("--rows", "--bag-length", "--input");
  flags
      .count<std::int64_t>("--max-rows", &Settings::max_rows, 1, max_rows,
                           "Caps each of the preset's tables (1,000,000)")
      ->needs(preset);
}

void add_request_flags(const Flags& flags) {
  add_lookup_flags(flags, "16", "DLRM-v2's", "zipf");
  flags.list(flags.count<std::int64_t>("--tables", &Settings::tables, 1, max_tables,
                                       "Tables, of DLRM-v2's sizes in turn (26)"));
  flags.count<std::int64_t>("--max-rows", &Settings::max_rows, 1, max_rows,
                            "Caps each table (100,000)");
  flags.app().get_option("--input")->excludes("--tables", "--max-rows");
}

void add_model_flags(const Flags& flags) {
  CLI::App& app = flags.app();
  app.add_option("file", flags.base().model, "A model file")->required();
  app.add_option("--update", flags.base().updates,
                 "Deltas or whole versions to take first, in order")
      ->type_name("FILE");
  app.add_flag("--huge-pages,!--mapped", flags.base().huge_pages,
               "Read the file into memory (the default), or map it");
  app.add_option("--memory-limit", flags.base().memory_limit,
                 "Serve large tables from disk, within so many bytes, such as 512MiB")
      ->transform(CLI::AsSizeValue(true).description(""))
      ->check(CLI::Range(std::int64_t{1}, INT64_MAX).description(""))
      ->type_name("SIZE");
  flags.list(flags.count<std::int64_t>("--bags", &Settings::bags, 0, max_lookups,
                                       "Bags for each feature (16)"));
  flags.list(flags.count<std::int64_t>("--bag-length", &Settings::bag_length, 0, max_lookups,
                                       "Lookups in a bag (1)"));
  flags.list(flags.choice("--distribution", &Settings::distribution,
                          in_order<Distribution>(distribution_names), "Of the indices (zipf)"));
  app.get_option("--input")->excludes("--bags", "--bag-length", "--distribution");
}

void add_frequency_scaling(const Flags& flags) {
  flags.app().add_flag("--scale-grad-by-freq", flags.base().scale_grad_by_freq,
                       "Divide a row's gradient by its count");
}

void add_optimizer_flags(const Flags& flags) {
  CLI::App& app = flags.app();
  Optimizer& optimizer = flags.base().optimizer;
  const auto member = [](auto field) {
    return [field](Settings & settings) -> auto& { return settings.optimizer.*field; };
  };
  const std::array rules{Rule::sgd,
                         Rule::adagrad,
                         Rule::rowwise_adagrad,
                         Rule::adam,
                         Rule::partial_rowwise_adam,
                         Rule::lamb,
                         Rule::partial_rowwise_lamb,
                         Rule::lars,
                         Rule::momentum_sgd,
                         Rule::ftrl};
  CLI::Option* rule = flags.list(flags.choice("--optimizer", member(&Optimizer::rule),
                                              by_library_name(rules), "Required without --preset"));
  CLI::Option* lr = app.add_option("--lr", optimizer.lr, "Required without --preset");
  flags.count<std::int64_t>("--steps", &Settings::steps, 0, 1'000'000'000,
                            "Steps taken before the result is read (1)");
  app.add_option("--eps", optimizer.eps, "Added to the divisor (1e-8)");
  app.add_option("--beta1", optimizer.beta1, "Adam and LAMB (0.9)");
  app.add_option("--beta2", optimizer.beta2, "Adam and LAMB (0.999)");
  app.add_option("--eta", optimizer.eta, "LARS (0.001)");
  app.add_option("--momentum", optimizer.momentum, "LARS and momentum-sgd (0.9)");
  app.add_option("--dampening", optimizer.dampening, "momentum-sgd (0)");
  app.add_flag("--nesterov", optimizer.nesterov, "momentum-sgd");
  app.add_flag("--maximize", optimizer.maximize, "Negate the gradient");
  app.add_flag("--eps-before-correction", optimizer.eps_before_correction, "Adam and LAMB");
  app.add_option("--initial-accumulator-value", optimizer.initial_accumulator_value,
                 "Adagrad and FTRL (0)");
  app.add_option("--lr-decay", optimizer.lr_decay, "Adagrad (0)");
  app.add_option("--l1", optimizer.l1, "FTRL (0)");
  app.add_option("--l2", optimizer.l2, "FTRL (0)");
  app.add_option("--weight-decay", optimizer.weight_decay, "Weight decay (0)");
  flags.choice("--decay", member(&Optimizer::decay),
               Choices<Decay>{{"l2", "decoupled"}, {Decay::l2, Decay::decoupled}},
               "The form of weight decay (l2)");
  app.add_option("--clip", optimizer.clip, "Clamps each element of grad_output");
  app.add_option("--grad-scale", optimizer.grad_scale, "Multiplies each row's gradient (1)");
  app.add_option("--max-row-norm", optimizer.max_row_norm, "Caps each updated row's 2-norm");
  flags.choice(
      "--rounding", member(&Optimizer::rounding),
      Choices<Rounding>{{"nearest", "stochastic"}, {Rounding::nearest, Rounding::stochastic}},
      "Of a 16-bit table (stochastic)");
  app.callback([&app, &optimizer, rule, lr] {
    for (const CLI::Option* option : {rule, lr}) {
      if (option->empty() && app.count("--preset") == 0) {
        throw CLI::RequiredError(option->get_name());
      }
    }
    if (rule->empty()) optimizer.rule = bench::dlrm_v2::rule;
    if (lr->empty()) optimizer.lr = bench::dlrm_v2::lr;
  });
}

void add_norm_flags(const Flags& flags, bool norm_is_optional) {
  Choices<std::optional<NormKind>> kinds{{norm_names.begin(), norm_names.end()},
                                         {NormKind::layer, NormKind::rms, std::nullopt}};
  if (!norm_is_optional) kinds.names.pop_back();
  flags.list(flags.choice("--norm", &Settings::norm, kinds, "The normalization (layer)"));
  flags.app().add_option("--eps", flags.base().norm_eps, "Added to the variance (1e-5)");
  flags.app().add_flag("--backward", flags.base().backward, "Compute the gradients instead");
  flags
      .list(flags.count<std::int64_t>("--tokens", &Settings::tokens, 0, max_lookups,
                                      "Generated rows to process (4,096)"))
      ->excludes("--input");
}

void add_commands(CLI::App& app, Request& request) {
  const auto command = [&](Command which, const std::string& help) {
    const Flags flags(app, request, which, help);
    add_run_flags(flags);
    if (which != Command::model) add_table_flags(flags);
    if (which != Command::tune) add_result_flags(flags);
    if (which != Command::quantize) add_out_dtype(flags);
    return flags;
  };
  const std::string format_help = "Quantize the table first, or name a uint8 table's layout";

  const Flags forward = command(Command::forward, "Pool table rows into bags");
  add_bag_flags(forward);
  add_format(forward, format_help);

  const Flags serve =
      command(Command::request, "Serve many-table requests on a prepared operation");
  add_request_flags(serve);
  add_format(serve, format_help);

  add_model_flags(command(Command::model, "Serve requests on a saved model"));

  const Flags backward = command(Command::backward, "Compute the table's gradient");
  add_bag_flags(backward);
  add_frequency_scaling(backward);
  backward.app().add_flag("--sparse", request.base.sparse, "Only the rows that were looked up");

  const Flags train = command(Command::train, "Run backward fused with an optimizer");
  add_bag_flags(train);
  add_frequency_scaling(train);
  add_optimizer_flags(train);

  const Flags quantize = command(Command::quantize, "Pack a table into 8, 4 or 2 bits, or FP8");
  add_rows(quantize);
  add_format(quantize, "The layout (int8)");

  add_norm_flags(command(Command::norm, "Run LayerNorm or RMSNorm"), false);

  const Flags block = command(Command::input_block, "Sum a model's embeddings and normalize them");
  add_rows(block);
  add_padding(block);
  add_norm_flags(block, true);

  const Flags tune = command(Command::tune, "Find forward's best BAGJIT_PREFETCH setting");
  add_bag_flags(tune);
  add_format(tune, format_help);
}

std::vector<Settings> expand(const Request& request) {
  std::vector<Settings> runs{request.base};
  for (const Axis& axis : request.axes) {
    if (runs.size() * axis.size > max_runs) {
      throw CLI::ValidationError("a sweep may have at most " + std::to_string(max_runs) + " runs");
    }
    std::vector<Settings> crossed;
    for (const Settings& run : runs) {
      for (std::size_t i = 0; i < axis.size; ++i) axis.apply(crossed.emplace_back(run), i);
    }
    runs = std::move(crossed);
  }
  return runs;
}

void check_output(const Settings& settings, std::size_t runs) {
  if (settings.output.empty()) return;
  if (runs > 1) throw CLI::ValidationError("--output", "holds one run, so no flag may be a list");
  std::error_code missing;
  if (std::filesystem::equivalent(settings.input, settings.output, missing)) {
    throw CLI::ValidationError("--output", "must not be the input, which is read in place");
  }
  const auto is_output = [&](const std::string& path) {
    return std::filesystem::equivalent(path, settings.output, missing);
  };
  if (is_output(settings.model) || std::ranges::any_of(settings.updates, is_output))
    throw CLI::ValidationError("--output", "must not be the model, nor one of its updates");
}

}  // namespace

CommandLine parse_command_line(int argc, const char* const* argv) {
  CLI::App app(
      "Runs and times bagjit's kernels. Flags shown with ... take lists, as in "
      "--width 32,64, and every combination runs.",
      "bagjit-bench");
  app.set_version_flag("--version", std::string("bagjit-bench ") + version());
  app.require_subcommand(0, 1);
  Request request;
  add_commands(app, request);
  try {
    app.parse(argc, argv);
    // Checked late, so that a misspelt command is named rather than reported missing.
    if (app.get_subcommands().empty()) throw CLI::RequiredError("A command");
    std::vector<Settings> runs = expand(request);
    check_output(request.base, runs.size());
    return {.runs = std::move(runs)};
  } catch (const CLI::ParseError& error) {
    return {.exit_code = app.exit(error) == 0 ? 0 : usage_error};
  }
}

}  // namespace bagjit::cli
