cmake_minimum_required(VERSION 3.18...3.31)
project(yolometer LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)
find_package(nanobind CONFIG REQUIRED)

# One module per instruction set, all from the same source. Python picks one at run time.
function(add_engine instruction_set)
  set(module _engine_${instruction_set})
  nanobind_add_module(${module} NOMINSIZE NB_DOMAIN yolometer_${instruction_set}
                      detection/engine/kernels/bindings.cpp)
  target_compile_definitions(${module} PRIVATE YOLOMETER_MODULE=${module})
  # The kernels rely on a * b + c becoming one fused instruction, and on square roots of vectors.
  target_compile_options(${module} PRIVATE -O3 -ffp-contract=fast -fno-math-errno -Wall -Wextra ${ARGN})
  target_link_libraries(${module} PRIVATE Threads::Threads)
  install(TARGETS ${module} LIBRARY DESTINATION detection/engine)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
  add_engine(neon)
else()
  add_engine(portable)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_engine(avx2 -mavx2 -mfma)
  add_engine(avx512 -mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma)
endif()

nanobind_add_module(_greedy_nms NOMINSIZE NB_DOMAIN yolometer_nms detection/processing/bindings.cpp)
# A fused instruction would round an IoU differently from torchvision.
target_compile_options(_greedy_nms PRIVATE -O3 -ffp-contract=off -Wall -Wextra)
install(TARGETS _greedy_nms LIBRARY DESTINATION detection/processing)
