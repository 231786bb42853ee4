// The threads that peers run on.
#pragma once

namespace bench::peers {

// Runs work(thread) for each thread, on the OpenMP pool that bagjit also uses.
template <class Work>
void on_threads(int threads, const Work& work) {
  if (threads == 1) return work(0);
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int thread = 0; thread < threads; ++thread) work(thread);
}

}  // namespace bench::peers
