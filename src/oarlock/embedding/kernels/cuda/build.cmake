# Builds the CUDA kernels, as `cmake -DNVCC=... -DJAXLIB_FOLDER=... -DJAXLIB_VERSION=... -P`.
#
# It writes liboarlock_cuda.so, or else no_cuda.txt with the reason, to the current folder. It never
# fails, because Oarlock works without these kernels. CMake's own support for CUDA would end the
# whole install if nvcc were broken or did not suit the C++ compiler.
#
# In nvcc.options, --fmad=false makes a GPU round as a CPU does, and the PTX serves newer cards.

function(give_up reason)
  message(WARNING "Oarlock will use its XLA kernels on a GPU, because ${reason}.")
  file(REMOVE liboarlock_cuda.so)
  file(WRITE no_cuda.txt "${reason}")
endfunction()

file(REMOVE no_cuda.txt)
if(NOT NVCC)
  give_up("nvcc was not found")
  return()
endif()

execute_process(COMMAND "${NVCC}" --version OUTPUT_VARIABLE banner ERROR_QUIET)
if(banner MATCHES "release ([0-9]+\\.[0-9]+)" AND CMAKE_MATCH_1 VERSION_LESS 12)
  give_up("${NVCC} is of CUDA ${CMAKE_MATCH_1}, which is too old")
  return()
endif()

# The CUDA runtime is linked statically and opens the driver only when it is first called. So the
# library loads on any machine, and shares no symbol with the runtime that JAX brings.
execute_process(
  COMMAND "${NVCC}" --options-file nvcc.options --shared --cudart=static
          --linker-options=--exclude-libs,ALL -isystem "${JAXLIB_FOLDER}/include"
          "-DOARLOCK_JAXLIB=\"${JAXLIB_VERSION}\"" ffi.cc lookup.cu update.cu
          -o "${CMAKE_CURRENT_BINARY_DIR}/liboarlock_cuda.so"
  WORKING_DIRECTORY "${CMAKE_CURRENT_LIST_DIR}"
  RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output)
if(NOT status EQUAL 0)
  message("${output}")
  string(REGEX MATCH "[^\n]*(error|fatal)[^\n]*" first_error "${output}")
  if(first_error STREQUAL "")
    set(first_error "status ${status}")
  endif()
  give_up("${NVCC} failed (${first_error})")
endif()
