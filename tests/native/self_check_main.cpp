// The kernels' self-check as a program of its own, for sanitizers and for other processors.
#include <cstdio>

#include "self_check.hpp"

int main() {
  for (int threads : {1, 3}) {
    const std::string failure = yolometer::SelfCheck::run(12, threads);
    if (!failure.empty()) {
      std::puts(failure.c_str());
      return 1;
    }
  }
  std::printf("%d lanes agree\n", yolometer::kLanes);
}
