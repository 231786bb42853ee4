add_executable(bagjit-growth growth.cpp job.cpp)
target_link_libraries(bagjit-growth PRIVATE bagjit::bagjit bagjit_bench_common)
set_target_properties(bagjit-growth PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
