# A user's project that builds bagjit as a part of itself.
cmake_minimum_required(VERSION 3.25)
project(server LANGUAGES C CXX)
add_compile_options(-ffast-math)
add_executable(server v0_1_0.cpp)

include(FetchContent)
FetchContent_Declare(bagjit GIT_REPOSITORY ${BAGJIT_URL} GIT_TAG main)
FetchContent_MakeAvailable(bagjit)
target_link_libraries(server PRIVATE bagjit::bagjit)

add_executable(c_server v0_1_0.c)
target_link_libraries(c_server PRIVATE bagjit::bagjit)

# This project's -ffast-math must not reach bagjit's sources.
set(probe ${CMAKE_CURRENT_BINARY_DIR}/strict_math.cpp)
file(WRITE ${probe} "#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__\n#error fast math\n#endif\n")
target_sources(bagjit_portable PRIVATE ${probe})

if(TARGET bagjit-bench OR CMAKE_BUILD_TYPE)
  message(FATAL_ERROR "bagjit built more than its library, or changed this project's build type")
endif()
