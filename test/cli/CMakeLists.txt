# These tests run the built programs, so they need bagjit-bench.
if(NOT TARGET bagjit-bench)
  return()
endif()

find_package(GTest REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)

add_executable(cli_test fixtures_test.cpp harness.cpp model_tool_test.cpp output_test.cpp
                        refusals_test.cpp reports_test.cpp results_test.cpp)
add_dependencies(cli_test bagjit-bench bagjit-growth bagjit-model)
set(suites Fixtures ModelTool Output Refusals Reports Results)
set(program_dirs $<TARGET_FILE_DIR:bagjit-bench>)
if(TARGET quickstart)
  target_sources(cli_test PRIVATE examples_test.cpp)
  add_dependencies(cli_test model_server movielens quickstart serving)
  list(APPEND suites Examples)
  string(APPEND program_dirs :$<TARGET_FILE_DIR:quickstart>)
endif()
target_compile_definitions(cli_test PRIVATE SOURCE_DIR="${PROJECT_SOURCE_DIR}"
                                            PROGRAM_DIRS="${program_dirs}")
# The tests' time goes to the programs that they run, so optimizing them would only slow the build.
target_compile_options(cli_test PRIVATE -O0)
target_link_libraries(cli_test PRIVATE bagjit::bagjit bagjit_result_bits GTest::gtest_main
                                       nlohmann_json::nlohmann_json)

foreach(suite IN LISTS suites)
  add_test(NAME cli.${suite} COMMAND cli_test --gtest_filter=${suite}.*)
  set_tests_properties(cli.${suite} PROPERTIES LABELS cli TIMEOUT 300)
endforeach()
