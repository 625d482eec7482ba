// The kernels' self-check as a program of its own, for sanitizers and for other processors.
#include <cstdio>

#include "self_check.hpp"

int main() {
  for (const yolometer::MicroKernel& kernel : yolometer::micro_kernels()) {
    for (int threads : {1, 3}) {
      const int rounds = kernel.is_int16 ? 2 : 12;  // its layers are far wider
      const std::string failure = yolometer::SelfCheck::run(rounds, threads, kernel.name);
      if (!failure.empty()) {
        std::printf("%s: %s\n", kernel.name, failure.c_str());
        return 1;
      }
    }
    std::printf("%s ", kernel.name);
  }
  std::printf("agree on %d lanes\n", yolometer::kLanes);
}
