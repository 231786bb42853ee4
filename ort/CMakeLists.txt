# libbagjit_onnx.so: the operators for ONNX Runtime. It holds its own copy of the library, and needs
# only the runtime's C header.
find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_c_api.h PATH_SUFFIXES ${onnxruntime_folders} REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS csrc/*.cpp)
add_library(bagjit_onnx SHARED ${sources} ${bagjit_objects})
add_library(bagjit::onnx ALIAS bagjit_onnx)
target_include_directories(bagjit_onnx SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE_DIR})
target_include_directories(bagjit_onnx PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                              $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(bagjit_onnx PRIVATE ${bagjit_link_items})
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/csrc/exports.map)
# nodelete: ONNX Runtime closes it with the session's options, and threads outlive those.
target_link_options(bagjit_onnx PRIVATE LINKER:-z,nodelete LINKER:--version-script=${exports})
set_target_properties(bagjit_onnx PROPERTIES EXPORT_NAME onnx LINK_DEPENDS ${exports}
                      CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)

if(BAGJIT_INSTALL)
  install(TARGETS bagjit_onnx EXPORT bagjit)
endif()
# The Python package, for its wheel and for scripts/test.
install(FILES $<TARGET_FILE:bagjit_onnx> DESTINATION bagjit_onnx
        COMPONENT onnx_python EXCLUDE_FROM_ALL)
install(DIRECTORY bagjit_onnx DESTINATION . COMPONENT onnx_python EXCLUDE_FROM_ALL
        FILES_MATCHING PATTERN *.py PATTERN py.typed PATTERN __pycache__ EXCLUDE)
if(SKBUILD_PROJECT_NAME STREQUAL bagjit_onnx)
  set(licences ${SKBUILD_METADATA_DIR}/licenses)
  install(FILES ../LICENSE DESTINATION ${licences} COMPONENT onnx_python)
  install(FILES ../third_party/NOTICES.md DESTINATION ${licences}/third_party COMPONENT onnx_python)
endif()
