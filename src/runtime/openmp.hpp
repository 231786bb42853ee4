// The process's OpenMP runtime, whichever compiler's it is.
#pragma once

namespace bagjit::openmp {

// Refuses this number of threads if the system has no runtime.
void require_runtime(int threads);

// The threads of a parallel region that this thread starts now, if it asks for `wanted`; 0 asks
// for the default. It is 1 where a region would nest or hang.
int team_size(int wanted);

// Runs body(context) on each thread of a team. Only for a `team_size` above 1.
void parallel(int threads, void (*body)(void*), void* context);

}  // namespace bagjit::openmp
