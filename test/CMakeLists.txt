find_package(GTest REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)
include(GoogleTest)

foreach(folder capi cli compat fuzz onnx package)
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
set_source_files_properties(support/conversions.cpp PROPERTIES COMPILE_OPTIONS -O3)  # 2^32 values
set_target_properties(bagjit_test_support PROPERTIES POSITION_INDEPENDENT_CODE ON)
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
bagjit_add_suite(bagjit_process_tests process LABEL stress
                 LIBRARIES bagjit::bagjit OpenMP::OpenMP_CXX)
target_compile_definitions(bagjit_process_tests PRIVATE
  BAGJIT_TEST_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
# It replaces operator new, which ThreadSanitizer needs for itself.
if(NOT thread_sanitized)
  bagjit_add_suite(bagjit_allocation_tests allocation LABEL allocation LIBRARIES bagjit::bagjit)
  target_compile_options(bagjit_allocation_tests PRIVATE -Wno-missing-field-initializers)
endif()

# Looks inside the library, and puts its own caller in front of each kernel: see checking_caller.cpp.
find_package(zydis CONFIG REQUIRED)
set(load_symbol _ZN6bagjit10CodeMemory4loadESt4spanIKhLm18446744073709551615EE)
bagjit_add_suite(bagjit_kernel_tests kernels LABEL kernels
                 LIBRARIES ${bagjit_link_items} Zydis::Zydis)
target_sources(bagjit_kernel_tests PRIVATE ${bagjit_objects})
target_compile_options(bagjit_kernel_tests PRIVATE -Wno-invalid-offsetof)
target_include_directories(bagjit_kernel_tests PRIVATE ../codegen ../src)
target_compile_definitions(bagjit_kernel_tests PRIVATE BAGJIT_TEST_LOAD_SYMBOL="${load_symbol}")
target_link_options(bagjit_kernel_tests PRIVATE LINKER:--wrap=${load_symbol})

# Programs that start or end in an unusual way.
foreach(program global_lifetime without_cpuinfo without_openmp)
  add_executable(bagjit_${program} startup/${program}.cpp)
  target_compile_options(bagjit_${program} PRIVATE -O0)
  target_link_libraries(bagjit_${program} PRIVATE bagjit_test_support bagjit::bagjit)
  add_test(NAME Startup.${program} COMMAND bagjit_${program})
  set_tests_properties(Startup.${program} PROPERTIES LABELS stress)
endforeach()
set_tests_properties(Startup.without_openmp PROPERTIES ENVIRONMENT OMP_PROC_BIND=true)
# The library looks cpuinfo's functions up by name.
set_target_properties(bagjit_without_cpuinfo PROPERTIES ENABLE_EXPORTS ON)

if(NOT sanitized)
  add_library(bagjit_plugin MODULE startup/plugin_constructor_plugin.cpp)
  add_executable(bagjit_plugin_constructor startup/plugin_constructor.cpp)
  target_link_libraries(bagjit_plugin_constructor PRIVATE bagjit::bagjit ${CMAKE_DL_LIBS})
  set_target_properties(bagjit_plugin_constructor PROPERTIES ENABLE_EXPORTS ON)
  add_test(NAME Startup.plugin_constructor
           COMMAND bagjit_plugin_constructor $<TARGET_FILE:bagjit_plugin>)
  set_tests_properties(Startup.plugin_constructor PROPERTIES LABELS stress TIMEOUT 30)

  add_library(bagjit_after_fork MODULE startup/load_after_fork_plugin.cpp)
  target_link_libraries(bagjit_after_fork PRIVATE bagjit::bagjit)
  add_executable(bagjit_load_after_fork startup/load_after_fork.cpp)
  target_link_libraries(bagjit_load_after_fork PRIVATE OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
  add_test(NAME Startup.load_after_fork
           COMMAND bagjit_load_after_fork $<TARGET_FILE:bagjit_after_fork>)
  set_tests_properties(Startup.load_after_fork PROPERTIES LABELS stress)

  set(BAGJIT_TEST_PYTHON python3 CACHE STRING "A Python with PyTorch, to load beside the library")
  add_library(bagjit_beside_libtorch MODULE startup/beside_libtorch_plugin.cpp)
  target_compile_options(bagjit_beside_libtorch PRIVATE -O0)
  target_link_libraries(bagjit_beside_libtorch PRIVATE bagjit_test_support bagjit::bagjit)
  add_test(NAME Startup.beside_libtorch
           COMMAND ${BAGJIT_TEST_PYTHON} ${CMAKE_CURRENT_SOURCE_DIR}/startup/beside_libtorch.py
                   $<TARGET_FILE:bagjit_beside_libtorch>)
  set_tests_properties(Startup.beside_libtorch PROPERTIES LABELS stress SKIP_RETURN_CODE 77)
endif()

# Run by hand: it takes 10 minutes.
add_executable(bagjit_soak soak/soak.cpp)
target_compile_options(bagjit_soak PRIVATE -O0)
target_link_libraries(bagjit_soak PRIVATE bagjit_test_support bagjit::bagjit)
