add_executable(example_c pool_and_train.c)
target_link_libraries(example_c PRIVATE bagjit::bagjit)
target_compile_options(example_c PRIVATE -pedantic)
set_target_properties(example_c PROPERTIES OUTPUT_NAME pool_and_train)

if(BAGJIT_BUILD_TESTS)
  add_test(NAME example.c COMMAND example_c)
  set_tests_properties(example.c PROPERTIES PASS_REGULAR_EXPRESSION
    "before: 5 50 \\| 16 160\nafter: 4 49 \\| 15.5 159.5\nprepared: 4 49 \\| 15.5 159.5\nrefused: [^\n]*indices.2. = 5")
endif()
