cmake_minimum_required(VERSION 3.25)

file(STRINGS include/bagjit/version.h version_line REGEX "define BAGJIT_VERSION ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(bagjit VERSION ${version} LANGUAGES C CXX)

option(BAGJIT_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(BAGJIT_BUILD_BENCH "Build bagjit-bench" ${PROJECT_IS_TOP_LEVEL})
option(BAGJIT_BUILD_EXAMPLES "Build the examples" ${PROJECT_IS_TOP_LEVEL})

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# A fused multiply-add happens only where the source asks for one, or the bits would differ.
add_compile_options(-Wall -Wextra -ffp-contract=off)

add_subdirectory(third_party)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp codegen/*.cpp)
add_library(bagjit ${sources})
add_library(bagjit::bagjit ALIAS bagjit)
target_compile_features(bagjit PUBLIC cxx_std_20)
target_include_directories(bagjit PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                           PRIVATE src ${PROJECT_SOURCE_DIR})
target_link_libraries(bagjit PRIVATE asmjit::asmjit PkgConfig::cpuinfo OpenMP::OpenMP_CXX)
set_target_properties(bagjit PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden
                                        VISIBILITY_INLINES_HIDDEN ON)
