# scripts/test runs the Python program, once the package is installed.
foreach(extension IN ITEMS c cpp)
  add_executable(compat_${extension} v0_1_0.${extension})
  target_link_libraries(compat_${extension} PRIVATE bagjit::bagjit)
  add_test(NAME compat.${extension} COMMAND compat_${extension})
endforeach()

set(models ${PROJECT_SOURCE_DIR}/test/fixtures/models)
foreach(extension IN ITEMS c cpp)
  add_executable(compat_v0_2_0_${extension} v0_2_0.${extension})
  target_link_libraries(compat_v0_2_0_${extension} PRIVATE bagjit::bagjit)
  add_test(NAME compat.v0_2_0.${extension}
           COMMAND compat_v0_2_0_${extension} ${models}/base.safetensors ${models}/delta.safetensors)
endforeach()

if(TARGET bagjit-bench)
  add_test(NAME compat.cli COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/v0_1_0.sh $<TARGET_FILE:bagjit-bench>)
endif()
