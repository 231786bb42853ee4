set(BAGJIT_PEERS_PYTHON "" CACHE FILEPATH "A Python that has torch and perhaps fbgemm-gpu-cpu")
set(BAGJIT_PEERS_RELEASE "" CACHE PATH "A folder with libbagjit.a of 0.2.0, and its source in src/")

find_package(CLI11 CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(bagjit_peers_method STATIC cells.cpp limit.cpp requests.cpp simulation.cpp
                                       workload.cpp)
target_link_libraries(bagjit_peers_method PUBLIC bagjit::bagjit bagjit_bench_common bagjit_safetensors
                                                 OpenMP::OpenMP_CXX)

# A shared library, so that the Python driver can time its own peers in the same process. FBGEMM
# is loaded at run time, so the build needs nothing of it.
add_library(bagjit_peers SHARED dlrm.cpp entry.cpp fbgemm.cpp forward.cpp fp8.cpp race.cpp
                                ragged.cpp ranking.cpp report.cpp request_report.cpp served.cpp
                                serving.cpp single.cpp training.cpp version.cpp)
target_link_libraries(bagjit_peers PRIVATE bagjit_peers_method CLI11::CLI11
                                           nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
set_target_properties(bagjit_peers bagjit_peers_method PROPERTIES CXX_VISIBILITY_PRESET hidden)
set_target_properties(bagjit_peers_method bagjit_safetensors PROPERTIES
                      POSITION_INDEPENDENT_CODE ON)

# These run once, and optimizing their libraries' templates would take most of the build's time.
set_source_files_properties(entry.cpp report.cpp PROPERTIES COMPILE_OPTIONS -O0)

add_executable(bagjit-peers main.cpp)
target_link_libraries(bagjit-peers PRIVATE bagjit_peers)

if(BAGJIT_PEERS_PYTHON)
  execute_process(COMMAND ${BAGJIT_PEERS_PYTHON} ${CMAKE_CURRENT_SOURCE_DIR}/locate.py
                  OUTPUT_VARIABLE located OUTPUT_STRIP_TRAILING_WHITESPACE
                  COMMAND_ERROR_IS_FATAL ANY)
  list(GET located 0 libtorch)
  list(GET located 1 fbgemm_wheel)
  # PyTorch may bring a newer C++ runtime than the system's, and only one can be loaded.
  get_filename_component(torch_libraries ${libtorch} DIRECTORY)
  target_link_options(bagjit-peers PRIVATE LINKER:--disable-new-dtags,-rpath,${torch_libraries})
endif()
set_source_files_properties(fbgemm.cpp PROPERTIES COMPILE_DEFINITIONS
                            "PEERS_LIBTORCH=\"${libtorch}\";PEERS_FBGEMM_WHEEL=\"${fbgemm_wheel}\"")

# The release has the present code's symbol names, so its module hides them and binds to its own.
if(BAGJIT_PEERS_RELEASE)
  add_library(bagjit_peers_release MODULE version.cpp)
  target_include_directories(bagjit_peers_release PRIVATE ${BAGJIT_PEERS_RELEASE}/src/include)
  target_link_libraries(bagjit_peers_release PRIVATE ${BAGJIT_PEERS_RELEASE}/libbagjit.a
                                                     ${bagjit_link_items})
  target_link_options(bagjit_peers_release PRIVATE LINKER:--exclude-libs,ALL,-Bsymbolic,-z,defs)
  set_target_properties(bagjit_peers_release PROPERTIES CXX_VISIBILITY_PRESET hidden)
  add_dependencies(bagjit_peers bagjit_peers_release)
  set(release_module $<TARGET_FILE:bagjit_peers_release>)
endif()
set_source_files_properties(race.cpp PROPERTIES COMPILE_DEFINITIONS
                            "PEERS_RELEASE=\"${release_module}\"")

if(BAGJIT_BUILD_TESTS)
  find_package(GTest CONFIG REQUIRED)
  add_executable(bagjit_peers_test method_test.cpp)
  target_link_libraries(bagjit_peers_test PRIVATE bagjit_peers_method GTest::gtest_main)
  add_test(NAME peers.method COMMAND bagjit_peers_test)
endif()
