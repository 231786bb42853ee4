find_package(nlohmann_json 3.11 CONFIG REQUIRED)

# The library's own reader and writer, which it does not export.
add_library(bagjit_safetensors STATIC $<TARGET_OBJECTS:bagjit_files>)
set_target_properties(bagjit_safetensors PROPERTIES LINKER_LANGUAGE CXX)
target_include_directories(bagjit_safetensors INTERFACE . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(bagjit_safetensors INTERFACE bagjit::bagjit)

add_library(bagjit_result_bits STATIC result_bits.cpp)
target_link_libraries(bagjit_result_bits PUBLIC bagjit_safetensors)

find_package(CLI11 CONFIG REQUIRED)
add_executable(bagjit-bench array.cpp bag_jobs.cpp flags.cpp main.cpp measure.cpp model_job.cpp
                            norm_jobs.cpp packed_table.cpp quantize_job.cpp random.cpp report.cpp
                            source.cpp tuning_row.cpp workload.cpp)
# `tune` changes the library's tuning, which a shared library does not export.
target_sources(bagjit-bench PRIVATE ${bagjit_objects})
target_include_directories(bagjit-bench PRIVATE ${PROJECT_SOURCE_DIR}/codegen)
target_link_libraries(bagjit-bench PRIVATE bagjit::bagjit bagjit_bench_common bagjit_result_bits
                                           CLI11::CLI11 nlohmann_json::nlohmann_json ${bagjit_link_items})
# These run once, and optimizing their libraries' templates would take most of the build's time.
set_source_files_properties(flags.cpp report.cpp PROPERTIES COMPILE_OPTIONS -O0)
set_target_properties(bagjit-bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
install(TARGETS bagjit-bench)
