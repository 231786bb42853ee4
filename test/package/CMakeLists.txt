# These build the library again, so there is nothing in them for a sanitizer.
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  return()
endif()

foreach(kind IN ITEMS static shared fetched)
  add_test(NAME package.${kind} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check_package.sh ${kind})
  # They start first, since they are the longest tests.
  set_tests_properties(package.${kind} PROPERTIES LABELS package COST 1000 ENVIRONMENT
    "CC=${CMAKE_C_COMPILER};CXX=${CMAKE_CXX_COMPILER};CMAKE_PREFIX_PATH=${asmjit_DIR}")
endforeach()

find_package(Python3 REQUIRED COMPONENTS Interpreter)
if(TARGET bagjit-bench)
  add_test(NAME docs.examples
           COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/check_docs.py
                   ${CMAKE_CXX_COMPILER} $<TARGET_FILE:bagjit-bench>)
endif()
