# scripts/test runs the Python program, once the package is installed.
foreach(extension IN ITEMS c cpp)
  add_executable(compat_${extension} v0_1_0.${extension})
  target_link_libraries(compat_${extension} PRIVATE bagjit::bagjit)
  add_test(NAME compat.${extension} COMMAND compat_${extension})
endforeach()

if(TARGET bagjit-bench)
  add_test(NAME compat.cli COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/v0_1_0.sh $<TARGET_FILE:bagjit-bench>)
endif()
