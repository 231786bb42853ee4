// A parent runs its own OpenMP loop and forks. The child is the first to load bagjit.
#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int /*argc*/, char** argv) {
  int threads = 0;
#pragma omp parallel num_threads(4) reduction(+ : threads)
  ++threads;
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    void* plugin = dlopen(argv[1], RTLD_NOW);
    _exit(plugin != nullptr && reinterpret_cast<bool (*)()>(dlsym(plugin, "converts"))() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return threads == 4 && status == 0 ? 0 : 1;
}
