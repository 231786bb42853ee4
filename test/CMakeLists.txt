find_package(GTest REQUIRED)
find_package(Threads REQUIRED)
include(GoogleTest)

foreach(folder capi cli compat fuzz package)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/CMakeLists.txt)
    add_subdirectory(${folder})
  endif()
endforeach()

set(sanitized false)
set(thread_sanitized false)
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=")
  set(sanitized true)
endif()
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=[a-z,]*thread")
  set(thread_sanitized true)
endif()

# The model and the testers. They link no library, so that a program may choose either target.
file(GLOB support_sources CONFIGURE_DEPENDS model/*.cpp support/*.cpp)
add_library(bagjit_test_support STATIC ${support_sources})
target_include_directories(bagjit_test_support PUBLIC . ${PROJECT_SOURCE_DIR}/include)
target_compile_options(bagjit_test_support PRIVATE -O1)
target_compile_definitions(bagjit_test_support PUBLIC
  BAGJIT_TEST_SANITIZED=${sanitized} BAGJIT_TEST_THREAD_SANITIZED=${thread_sanitized})
target_link_libraries(bagjit_test_support PUBLIC Threads::Threads)

# One GoogleTest program from every source in a folder. The cases only describe work, so they are
# not worth optimizing.
function(bagjit_add_suite target folder)
  cmake_parse_arguments(PARSE_ARGV 2 suite "" "LABEL" "LIBRARIES")
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_executable(${target} ${sources})
  target_compile_options(${target} PRIVATE -O0)
  target_link_libraries(${target} PRIVATE bagjit_test_support ${suite_LIBRARIES} GTest::gtest_main)
  # The tests run more threads than there are cores, where spinning would only take turns away.
  gtest_discover_tests(${target} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES
    LABELS ${suite_LABEL} TIMEOUT 600 ENVIRONMENT OMP_WAIT_POLICY=passive)
endfunction()

bagjit_add_suite(bagjit_tests ops LABEL ops LIBRARIES bagjit::bagjit)
