# Turns each BAGJIT_BUILD_* that is AUTO into ON or OFF, for this run only: a dependency that is
# installed later is then noticed.

# bagjit_decide(PART DEBIAN_PACKAGES [VARIABLE THAT MUST BE TRUE]...)
function(bagjit_decide part packages)
  set(BAGJIT_BUILD_${part} ON PARENT_SCOPE)
  foreach(found IN LISTS ARGN)
    if(NOT ${found})
      message(STATUS "bagjit: the optional BAGJIT_BUILD_${part} is off. On Debian it needs: ${packages}")
      set(BAGJIT_BUILD_${part} OFF PARENT_SCOPE)
      return()
    endif()
  endforeach()
endfunction()

# Asking for the peers or the fuzzers asks for what they are a part of.
if(BAGJIT_BUILD_BENCH STREQUAL AUTO AND NOT BAGJIT_BUILD_PEERS AND NOT BAGJIT_BUILD_FUZZERS)
  find_package(CLI11 CONFIG QUIET)
  bagjit_decide(BENCH libcli11-dev CLI11_FOUND)
endif()

if(BAGJIT_BUILD_EXAMPLES STREQUAL AUTO)
  find_path(LIBCSV_INCLUDE_DIR csv.h)
  find_library(LIBCSV_LIBRARY csv)
  bagjit_decide(EXAMPLES libcsv-dev LIBCSV_INCLUDE_DIR LIBCSV_LIBRARY)
endif()

# Where Microsoft's archives, Debian and conda-forge keep it under a prefix's include/.
set(onnxruntime_folders onnxruntime onnxruntime/core/session)
if(BAGJIT_BUILD_ONNX STREQUAL AUTO)
  find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_c_api.h PATH_SUFFIXES ${onnxruntime_folders})
  set(recent "")
  if(ONNXRUNTIME_INCLUDE_DIR)
    file(STRINGS ${ONNXRUNTIME_INCLUDE_DIR}/onnxruntime_c_api.h recent REGEX KernelContext_ParallelFor)
  endif()
  bagjit_decide(ONNX "libonnxruntime-dev, 1.17 or later, which scripts/wheel fetches itself" recent)
endif()

if(BAGJIT_BUILD_TESTS STREQUAL AUTO AND NOT BAGJIT_BUILD_FUZZERS)
  find_package(GTest QUIET)
  find_package(zydis CONFIG QUIET)
  find_package(OpenMP QUIET COMPONENTS CXX)
  find_package(Python3 QUIET COMPONENTS Interpreter)
  bagjit_decide(TESTS "libgtest-dev libgmock-dev libzydis-dev libzycore-dev python3, and OpenMP"
                GTest_FOUND zydis_FOUND OpenMP_FOUND Python3_FOUND)
endif()
