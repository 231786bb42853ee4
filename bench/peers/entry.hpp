// The benchmark's one entry point, for main.cpp and for the Python driver.
#pragma once

namespace bench::peers {

// Rivals that live in the calling program. They join each forward cell, on the cell's own memory.
struct Guests {
  // Takes the cell as JSON. Returns a JSON list of {"peer", "setting"}, or null on failure.
  const char* (*prepare)(const char* cell);
  // Runs one of them over the cell's current batches. Returns the seconds taken, or -1 on failure.
  double (*run)(int rival);
  // The result of the last batch that ran.
  const void* (*output)();
};

}  // namespace bench::peers

extern "C" [[gnu::visibility("default")]] int bagjit_peers_main(int argc, const char* const* argv,
                                                                const bench::peers::Guests* guests);
