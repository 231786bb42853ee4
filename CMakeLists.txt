cmake_minimum_required(VERSION 3.25)

file(STRINGS include/bagjit/version.h version_line REGEX "define BAGJIT_VERSION ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(bagjit VERSION ${version} LANGUAGES C CXX
        DESCRIPTION "EmbeddingBag kernels generated at run time for AVX2 and AVX-512")

# As part of another project or of the Python package, only the library is built.
set(standalone OFF)
set(parts OFF)
if(PROJECT_IS_TOP_LEVEL AND NOT SKBUILD)
  set(standalone ON)
  set(parts AUTO)
endif()
foreach(part TESTS BENCH EXAMPLES ONNX)
  set(BAGJIT_BUILD_${part} ${parts} CACHE STRING "ON, OFF, or AUTO: where its dependencies are found")
endforeach()
option(BAGJIT_BUILD_PEERS "Build the benchmarks against other libraries" OFF)
option(BAGJIT_BUILD_FUZZERS "Build the libFuzzer programs; needs Clang and the tests" OFF)
option(BAGJIT_INSTALL "Install the library, its headers and its package files" ${standalone})

if(PROJECT_IS_TOP_LEVEL)
  option(BUILD_SHARED_LIBS "Build a shared library, not a static one" OFF)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 16)
endif()
set(CMAKE_C_STANDARD 99)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
# Whatever a parent project asks for, NaN is respected, sums keep their order, and a fused
# multiply-add happens only where the source has one. Otherwise the bits would differ.
# Clang warns if -fno-fast-math overrides a parent's contraction, so that is switched off first too.
add_compile_options(-Wall -Wextra "SHELL:-ffp-contract=off -fno-fast-math -ffp-contract=off")
# GCC takes the sources of a unity build for headers, where a private type would be a fault.
add_compile_options("$<$<AND:$<BOOL:$<TARGET_PROPERTY:UNITY_BUILD>>,\
$<COMPILE_LANG_AND_ID:CXX,GNU>>:-Wno-subobject-linkage>")

include(GNUInstallDirs)

include(cmake/layers.cmake)
add_subdirectory(third_party)
include(cmake/optional_parts.cmake)

add_library(bagjit ${bagjit_objects})
add_library(bagjit::bagjit ALIAS bagjit)
target_compile_features(bagjit INTERFACE cxx_std_20)
target_include_directories(bagjit INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                            $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(bagjit PRIVATE ${bagjit_link_items})
set_target_properties(bagjit PROPERTIES
  LINKER_LANGUAGE CXX VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
if(BUILD_SHARED_LIBS)
  set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
  # nodelete: threads still run the library's thread-local destructors after a dlclose.
  target_link_options(bagjit PRIVATE LINKER:-z,nodelete LINKER:--version-script=${exports})
  set_target_properties(bagjit PROPERTIES LINK_DEPENDS ${exports})
  # The programs that are installed beside it find it under any prefix.
  list(APPEND CMAKE_INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}")
endif()

if(BAGJIT_INSTALL)
  include(cmake/install.cmake)
endif()

# What follows spends most of its build on headers, so several sources make one translation
# unit. The library does that too under -DCMAKE_UNITY_BUILD=ON, so no two sources of any target may
# share a private name.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()
if(BAGJIT_BUILD_TESTS)
  enable_testing()
endif()
if((PROJECT_IS_TOP_LEVEL OR BAGJIT_INSTALL) AND NOT SKBUILD_PROJECT_NAME STREQUAL bagjit_onnx)
  add_subdirectory(tools/model)
endif()
if(BAGJIT_BUILD_ONNX)
  add_subdirectory(ort)
endif()
if(BAGJIT_BUILD_BENCH)
  add_subdirectory(bench)
endif()
if(BAGJIT_BUILD_EXAMPLES)
  add_subdirectory(examples)
  add_subdirectory(examples/c)
endif()
if(BAGJIT_BUILD_TESTS)
  add_subdirectory(test)
endif()
if(SKBUILD AND NOT SKBUILD_PROJECT_NAME STREQUAL bagjit_onnx)
  add_subdirectory(python)
endif()
