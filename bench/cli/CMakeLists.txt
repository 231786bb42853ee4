find_package(nlohmann_json 3.11 CONFIG REQUIRED)

add_library(bagjit_safetensors STATIC mapped_file.cpp safetensors.cpp)
target_compile_features(bagjit_safetensors PUBLIC cxx_std_20)
target_include_directories(bagjit_safetensors PUBLIC .)
target_link_libraries(bagjit_safetensors PRIVATE bagjit_bench_common nlohmann_json::nlohmann_json)

add_library(bagjit_result_bits STATIC result_bits.cpp)
target_link_libraries(bagjit_result_bits PUBLIC bagjit_safetensors)

find_package(CLI11 CONFIG REQUIRED)
add_executable(bagjit-bench array.cpp bag_jobs.cpp flags.cpp main.cpp measure.cpp norm_jobs.cpp
                            packed_table.cpp quantize_job.cpp random.cpp report.cpp source.cpp
                            workload.cpp)
target_link_libraries(bagjit-bench PRIVATE bagjit::bagjit bagjit_bench_common bagjit_result_bits
                                           CLI11::CLI11 nlohmann_json::nlohmann_json)
# These run once, and optimizing their libraries' templates would take most of the build's time.
set_source_files_properties(flags.cpp report.cpp PROPERTIES COMPILE_OPTIONS -O0)
set_target_properties(bagjit-bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
install(TARGETS bagjit-bench)
