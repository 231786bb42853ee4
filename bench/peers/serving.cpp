// Request cells: bagjit's forms beside a loop over FBGEMM's kernels and the release.
#include <algorithm>
#include <array>
#include <deque>

#include "race.hpp"
#include "served.hpp"
#include "suites.hpp"
#include "threads.hpp"

namespace bench::peers {
namespace {

struct Model : ServedTables {
  Model(SharedTable& memory, const RequestCell& cell)
      : ServedTables(memory, cell.format, shapes_of(cell)), cell(cell) {}

  RequestCell cell;
};

// What one thread serves: every rival reads these arrays and writes this output.
struct Client {
  Client(const Model& model, std::uint64_t seed)
      : arrays(model.cell, seed),
        output(output_for(model.cell.format), model.cell.batch, model.width) {}

  Action run(const bagjit::PreparedForward& operation, const bagjit::Request& request) const {
    return [operation, &request, view = output.view] { operation.run(request, view); };
  }

  Action run(const Version& version, const Model& model) const {
    std::vector<Rows> tables;
    for (const bagjit::Table& table : model.tables) tables.emplace_back(table.weight);
    return version.forward(tables, std::array{Arrays{arrays.indices.data(), arrays.offsets}},
                           output.view);
  }

  // How many requests a rival serves in a row.
  [[nodiscard]] int turn() const {
    return static_cast<int>(std::clamp<std::int64_t>(65'536 / std::ssize(arrays.indices), 1, 32));
  }

  RequestArrays arrays;
  OwnedMatrix output;
  const Action refresh = [this] { arrays.refresh(); };
};

// On the requests of later seeds, which are never timed.
bagjit::PreparedForward tune(const bagjit::PreparedForward& operation, const Model& model,
                             const Client& client, std::uint64_t seed) {
  std::deque<RequestArrays> arrays;
  std::vector<bagjit::Request> sample(8UL * client.turn());
  for (auto& request : sample) request = arrays.emplace_back(model.cell, ++seed).flat();
  return operation.tuned(sample);
}

// `rivals` starts with FBGEMM, the prepared form and then the release, if there is one.
RequestResult::Speed speed_of(const std::vector<Latency>& rivals, bool has_release) {
  RequestResult::Speed speed{rivals[0].p50 / rivals[1].p50};
  if (has_release) speed.over_release = rivals[2].p50 / rivals[1].p50;
  return speed;
}

RequestResult compare(Session& session, const RequestCell& cell, const Version* release) {
  const Model model(session.table, cell);
  const Client client(model, session.seed);
  const auto [prefetch, loop] = fastest_loop(
      model,
      {client.arrays.indices.data(), offsets_by_table(client.arrays.offsets, cell.batch),
       client.output.view, client.refresh, client.turn()},
      session.effort);
  RequestResult result{.cell = cell, .fbgemm_prefetch = prefetch, .forms = {{"prepared"}}};
  std::vector<Action> rivals{loop, client.run(present, model)};

  // Our forms and the release must give the same bits, and FBGEMM the same values.
  const auto& output = client.output;
  const auto& view = output.view;
  const auto expected = output.written_by(rivals[1]);
  require_agreement({expected.data(), view.format, view.rows, view.width},
                    {output.written_by(loop).data(), view.format, view.rows, view.width},
                    label(cell) + ": FBGEMM");
  const auto enter = [&](const char* name, const Action& rival) {
    require_same_bits(expected, output.written_by(rival), label(cell) + ": " + name);
    rivals.push_back(rival);
  };
  if (release != nullptr) enter("0.2.0", client.run(*release, model));
  const std::size_t judged = rivals.size();
  const auto add_form = [&](const char* name, const Action& rival) {
    result.forms.push_back({name});
    enter(name, rival);
  };
  const auto prepared = model.prepare();
  const auto& flat = client.arrays.flat();
  bagjit::Lookups lookups{.bags = flat.bags, .features = model.features};
  add_form("one call", [&] {
    lookups.indices = flat.indices;
    bagjit::forward(model.tables, lookups, view, {}, {.threads = 1});
  });
  if (session.tuned) {
    add_form("tuned", client.run(tune(prepared, model, client, session.seed), flat));
  }
  if (cell.lengths != Lengths::ragged) {
    add_form("fixed", client.run(prepared, client.arrays.fixed_lengths()));
  }

  // At least 100 requests each, so that there is a 99th percentile.
  const auto budget = Budget{.min_rounds = std::max(11, (99 + client.turn()) / client.turn()),
                             .max_rounds = 400,
                             .seconds = 0.12}
                          .times(session.effort);
  const auto latencies = time_requests(rivals, client.refresh, client.turn(), budget);
  result.fbgemm = latencies[0];
  result.forms[0].latency = latencies[1];
  if (release != nullptr) result.release = latencies[2];
  for (std::size_t form = 1; form < result.forms.size(); ++form) {
    result.forms[form].latency = latencies[judged + form - 1];
  }
  result.speed = speed_of(latencies, release != nullptr);
  if (std::min(result.speed.over_fbgemm, result.speed.over_release.value_or(1)) < clear_loss) {
    rivals.resize(judged);
    result.recheck = speed_of(time_requests(rivals, client.refresh, client.turn(), budget.times(3)),
                              release != nullptr);
  }
  return result;
}

}  // namespace

bool Filter::allows(const RequestCell& cell) const {
  return among(ids, cell.id) && among(formats, bagjit::name(cell.format)) &&
         among(widths, cell.width) && among(tables, cell.tables) && among(batches, cell.batch) &&
         among(lengths, name(cell.lengths)) && among(patterns, "zipf") && among(threads, 1) &&
         table_bytes.empty();
}

void compare_requests(Session& session, const std::string& suite) {
  auto cells = request_cells();
  std::erase_if(cells, [&](const RequestCell& cell) { return !session.filter.allows(cell); });
  if (cells.empty()) session.report.skip(suite + ": no cell passes the filters");
  // The cells are a product, so a plain stride would keep only some batch sizes.
  Random(session.seed).shuffle(std::span(cells));
  cells.resize((cells.size() + session.filter.every - 1) / session.filter.every);
  std::ranges::sort(cells, {}, &RequestCell::id);
  const Version* const release = load_release(session.report);
  for (std::size_t done = 0; const RequestCell& cell : cells) {
    Report::progress(suite, done++, cells.size());
    session.report.add(compare(session, cell, release));
  }
  session.report.summarize_requests();
}

void measure_sharing(Session& session, const std::string& suite) {
  for (const RequestCell& cell : request_cells()) {
    if (cell.format != bagjit::Format::fp32 || cell.width != 16) continue;
    if (cell.lengths != Lengths::one_hot || !session.filter.allows(cell)) continue;
    const Model model(session.table, cell);
    // Each thread allocates its own arrays, so that the two share no cache line by accident.
    std::array<std::optional<Client>, 2> clients;
    on_threads(2, [&](int thread) { clients[thread].emplace(model, 2 * session.seed + thread); });
    const auto requests = std::max(8, static_cast<int>(32'768 / (cell.tables * cell.batch)));
    const auto rival = [&](const std::array<bagjit::PreparedForward, 2>& operations) {
      return Rival{"bagjit", "", [&, operations] {
                     std::array<double, 2> seconds{};
                     on_threads(2, [&](int thread) {
                       const Client& client = *clients[thread];
                       const auto run = client.run(operations[thread], client.arrays.flat());
                       seconds[thread] = smooth_median(time_each(run, client.refresh, requests));
                     });
                     return std::max(seconds[0], seconds[1]);
                   }};
    };
    const auto one = model.prepare();
    const auto samples = interleave(
        {rival({one, one}), rival({one, model.prepare()})}, [] {},
        Budget{.min_rounds = 41}.times(session.effort));
    session.report.add({suite, label(cell) + ": speed shared, over one apiece",
                        ratio(samples[1], samples[0]), "x"});
  }
}

}  // namespace bench::peers
