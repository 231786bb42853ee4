# scripts/test runs the Python programs, once the packages are installed.
set(models ${PROJECT_SOURCE_DIR}/test/fixtures/models)
set(arguments_v0_2_0 ${models}/base.safetensors ${models}/delta.safetensors)
set(arguments_v0_3_0 ${models}/ranker.safetensors ${models}/ranker_delta.safetensors
                     ${models}/pieces.safetensors)
foreach(release IN ITEMS v0_1_0 v0_2_0 v0_3_0)
  foreach(extension IN ITEMS c cpp)
    set(program compat_${release}_${extension})
    add_executable(${program} ${release}.${extension})
    target_link_libraries(${program} PRIVATE bagjit::bagjit)
    add_test(NAME compat.${release}.${extension} COMMAND ${program} ${arguments_${release}})
  endforeach()
endforeach()

if(TARGET bagjit-bench)
  add_test(NAME compat.cli COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/v0_1_0.sh $<TARGET_FILE:bagjit-bench>)
endif()
if(TARGET bagjit-model)
  add_test(NAME compat.model_tool
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/v0_3_0.sh $<TARGET_FILE:bagjit-model> ${models})
endif()
