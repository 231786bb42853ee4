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
if(TARGET bagjit-bench)
  add_test(NAME docs.examples
           COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/check_docs.py
                   ${CMAKE_CXX_COMPILER} $<TARGET_FILE:bagjit-bench>)
endif()
