cmake_minimum_required(VERSION 3.20)
project(oarlock LANGUAGES NONE)

option(OARLOCK_SANITIZE "Build the kernels with AddressSanitizer and UBSan" OFF)
option(OARLOCK_CUDA "Build the CUDA kernels if nvcc is found" ON)
set(KERNELS oarlock/embedding/kernels)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR WIN32)
  message(WARNING "No working GCC or Clang: Oarlock will use its XLA kernels on the CPU.")
  return()
endif()
enable_language(CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import jaxlib.version as v, os; print(os.path.dirname(v.__file__), v.__version__, sep=';', end='')"
  OUTPUT_VARIABLE JAXLIB COMMAND_ERROR_IS_FATAL ANY)
list(GET JAXLIB 0 JAXLIB_FOLDER)
list(GET JAXLIB 1 JAXLIB_VERSION)

add_library(oarlock_kernels MODULE src/${KERNELS}/cpu/ffi.cc)
set_target_properties(oarlock_kernels PROPERTIES
  SUFFIX ".so" CXX_STANDARD 17 CXX_STANDARD_REQUIRED ON
  CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
target_include_directories(oarlock_kernels SYSTEM PRIVATE "${JAXLIB_FOLDER}/include")
target_compile_definitions(oarlock_kernels PRIVATE OARLOCK_JAXLIB="${JAXLIB_VERSION}")
# Without fused multiply-adds every instruction set gives the same bits. The errno and trapping
# flags let square roots and selects vectorise, and change no result.
target_compile_options(oarlock_kernels PRIVATE
  -Wall -Wextra -Wno-psabi -fopenmp-simd -ffp-contract=off -fno-math-errno -fno-trapping-math)

if(OARLOCK_SANITIZE)
  set(SANITIZERS -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  target_compile_options(oarlock_kernels PRIVATE ${SANITIZERS} -O1 -g1)
  target_link_options(oarlock_kernels PRIVATE ${SANITIZERS})
endif()

install(TARGETS oarlock_kernels DESTINATION ${KERNELS})

if(OARLOCK_CUDA AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  find_program(OARLOCK_NVCC nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
  add_custom_target(oarlock_cuda ALL VERBATIM
    COMMAND "${CMAKE_COMMAND}" "-DNVCC=${OARLOCK_NVCC}" "-DJAXLIB_FOLDER=${JAXLIB_FOLDER}"
            "-DJAXLIB_VERSION=${JAXLIB_VERSION}"
            -P "${PROJECT_SOURCE_DIR}/src/${KERNELS}/cuda/build.cmake")
  install(FILES "${PROJECT_BINARY_DIR}/liboarlock_cuda.so" "${PROJECT_BINARY_DIR}/no_cuda.txt"
          DESTINATION ${KERNELS} OPTIONAL)
endif()
