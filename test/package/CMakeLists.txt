# These build the library again, so there is nothing in them for a sanitizer.
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  return()
endif()

# They take the same compilers and dependencies as this build.
set(environment CC=set:${CMAKE_C_COMPILER} CXX=set:${CMAKE_CXX_COMPILER})
foreach(key ASMJIT CPUINFO JSON)
  list(APPEND environment BAGJIT_${key}_SOURCE=set:${BAGJIT_${key}_SOURCE})
endforeach()
foreach(prefix IN LISTS CMAKE_PREFIX_PATH asmjit_DIR nlohmann_json_DIR)
  list(APPEND environment CMAKE_PREFIX_PATH=path_list_append:${prefix})
endforeach()

foreach(kind IN ITEMS static shared fetched)
  add_test(NAME package.${kind} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check_package.sh ${kind})
  # They start first, since they are the longest tests.
  set_tests_properties(package.${kind} PROPERTIES LABELS package COST 1000
                       ENVIRONMENT_MODIFICATION "${environment}")
endforeach()

find_package(Python3 REQUIRED COMPONENTS Interpreter)
file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/*.md ${PROJECT_SOURCE_DIR}/docs/*.md)
add_custom_command(OUTPUT manual.cpp DEPENDS manual.py ${pages}
                   COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/manual.py manual.cpp)
add_executable(bagjit_manual manual.cpp)
target_link_libraries(bagjit_manual PRIVATE bagjit::bagjit)
add_test(NAME docs.cpp COMMAND bagjit_manual)
add_test(NAME docs.examples COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/check_docs.py)
