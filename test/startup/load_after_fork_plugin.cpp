#include <vector>

#include "bagjit/convert.hpp"

// Large enough to be shared among threads.
extern "C" bool converts() {
  const std::vector<float> input(1 << 21, 3);
  std::vector<double> output(input.size());
  bagjit::convert(input, output, {.threads = 4});
  return output == std::vector<double>(input.size(), 3);
}
