set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

add_executable(bagjit-updates updates.cpp)
target_link_libraries(bagjit-updates PRIVATE bagjit::bagjit bagjit_bench_common)

add_executable(bagjit-scores scores.cpp)
target_link_libraries(bagjit-scores PRIVATE bagjit::bagjit bagjit_bench_common)

add_executable(bagjit-versions versions.cpp)
target_link_libraries(bagjit-versions PRIVATE bagjit::bagjit bagjit_bench_common)

add_executable(bagjit-disk disk.cpp)
target_link_libraries(bagjit-disk PRIVATE bagjit_safetensors bagjit_bench_common)

# Built only where both of its rivals are installed.
find_package(absl CONFIG QUIET)
find_path(BOOST_UNORDERED_INCLUDE_DIR boost/unordered/unordered_flat_map.hpp)
if(absl_FOUND AND BOOST_UNORDERED_INCLUDE_DIR)
  add_executable(bagjit-ids ids.cpp)
  target_include_directories(bagjit-ids SYSTEM PRIVATE ${BOOST_UNORDERED_INCLUDE_DIR})
  target_link_libraries(bagjit-ids PRIVATE bagjit::bagjit bagjit_bench_common absl::flat_hash_map)
endif()
