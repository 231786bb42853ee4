# bagjit-model. It holds the library's objects, so that it runs from a wheel or from any folder.
add_executable(bagjit-model chains.cpp import.cpp inspect.cpp main.cpp npy.cpp ${bagjit_objects})
target_include_directories(bagjit-model PRIVATE ../../include ../../codegen ../../src)
target_link_libraries(bagjit-model PRIVATE ${bagjit_link_items})
# The library does all that takes time.
target_compile_options(bagjit-model PRIVATE -O1)
set_target_properties(bagjit-model PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
if(DEFINED SKBUILD_SCRIPTS_DIR)
  install(TARGETS bagjit-model DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT python)
elseif(BAGJIT_INSTALL)
  install(TARGETS bagjit-model)
endif()
