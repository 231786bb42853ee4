add_executable(capi_test boundary_test.cpp model_test.cpp operations_test.cpp prepared_test.cpp
               training_test.cpp)
target_link_libraries(capi_test PRIVATE bagjit::bagjit GTest::gtest_main)
target_compile_definitions(capi_test PRIVATE BAGJIT_TEST_FIXTURES="${PROJECT_SOURCE_DIR}/test/fixtures")
# C's designated initializers leave fields zero on purpose.
target_compile_options(capi_test PRIVATE -Wno-missing-field-initializers)
add_test(NAME capi COMMAND capi_test)
set_tests_properties(capi PROPERTIES LABELS capi)
