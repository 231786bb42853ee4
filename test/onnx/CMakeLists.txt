# ONNX Runtime's library is needed only here. The Python tests are in ort/tests.
if(NOT BAGJIT_BUILD_ONNX)
  return()
endif()
find_library(ONNXRUNTIME_LIBRARY onnxruntime)
if(NOT ONNXRUNTIME_LIBRARY)
  message(STATUS "bagjit: the C++ test of ONNX Runtime is off, since libonnxruntime is missing")
  return()
endif()

add_executable(bagjit_onnx_sessions sessions.cpp)
target_compile_options(bagjit_onnx_sessions PRIVATE -O0)
target_compile_definitions(bagjit_onnx_sessions PRIVATE
  BAGJIT_TEST_FIXTURES="${PROJECT_SOURCE_DIR}/test/fixtures")
target_include_directories(bagjit_onnx_sessions PRIVATE ..)
target_include_directories(bagjit_onnx_sessions SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE_DIR})
target_link_libraries(bagjit_onnx_sessions PRIVATE
  bagjit::bagjit bagjit::onnx ${ONNXRUNTIME_LIBRARY} Threads::Threads)
# conda-forge's build needs a newer libstdc++ than the compiler's, and finds it beside itself.
target_link_options(bagjit_onnx_sessions PRIVATE LINKER:--allow-shlib-undefined)
add_test(NAME Onnx.sessions COMMAND bagjit_onnx_sessions)
set_tests_properties(Onnx.sessions PROPERTIES LABELS stress)
