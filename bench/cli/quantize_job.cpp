#include "bagjit/convert.hpp"
#include "job.hpp"
#include "packed_table.hpp"

namespace bagjit::cli {
namespace {

Array float_table(const Source& source) {
  const Settings& settings = source.settings();
  if (!source.has_file()) {
    const Format dtype = settings.dtype.value_or(default_dtype);
    const std::int64_t rows = settings.rows.value_or(default_rows);
    const std::int64_t width = settings.width.value_or(default_width);
    source.require_room(bytes_of(dtype, rows, width) +
                        bytes_of(settings.format.value_or(Format::int8), rows, width));
    return source.generate("weight", dtype, {rows, width});
  }
  if (has_packed_table(source)) source.fail("weight is uint8, so it is packed already");
  Array table = source.table("weight");
  source.check_flags("weight", table);
  return table;
}

class QuantizeJob final : public Job {
 public:
  explicit QuantizeJob(const Source& source)
      : source_(source),
        table_(float_table(source)),
        packed_(source.settings().format.value_or(Format::int8), table_.shape()) {}

  void run(const Execution& execution) override {
    quantize(table_.matrix(), packed_.mutable_matrix(), execution);
  }

  safetensors::Contents compute(const Execution& execution) override {
    run(execution);
    return {.tensors = {{"weight", packed_.tensor()}}, .metadata = packed_metadata(packed_)};
  }

  // With its lookups, the saved file is an input for forward.
  void add_companions(safetensors::Contents& result) const override {
    for (const char* name : {"indices", "offsets", "lengths", "per_sample_weights"}) {
      if (source_.has(name)) result.tensors[name] = source_.file().tensors.at(name);
    }
  }

  [[nodiscard]] Record describe() const override {
    return {{"dtype", name(table_.format())},
            {"format", name(packed_.format())},
            {"rows", table_.rows()},
            {"width", table_.width()},
            {"bytes", std::ssize(packed_.tensor().data)}};
  }
  [[nodiscard]] std::int64_t lookups() const override { return table_.rows(); }

 private:
  const Source& source_;
  Array table_;
  Array packed_;
};

}  // namespace

std::unique_ptr<Job> make_quantize(const Source& source) {
  return std::make_unique<QuantizeJob>(source);
}

}  // namespace bagjit::cli
