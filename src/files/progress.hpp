// How far this thread's long work on a file has come, for a program that shows it.
#pragma once

#include <cstdint>

namespace bagjit::files {

class ProgressWatcher {
 public:
  virtual ~ProgressWatcher() = default;
  // Each pass counts: reading a file, checking its rows, and both readings of a table to be saved.
  virtual void advance(std::int64_t bytes) = 0;
};

inline constinit thread_local ProgressWatcher* progress_watcher = nullptr;

inline void note_progress(std::int64_t bytes) {
  if (progress_watcher != nullptr) progress_watcher->advance(bytes);
}

}  // namespace bagjit::files
