set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS dlrm_v2.json)
file(READ dlrm_v2.json dlrm)
string(JSON dlrm_tables LENGTH "${dlrm}" rows)
foreach(key rows bag_lengths width lr)
  string(JSON value GET "${dlrm}" ${key})
  string(REGEX REPLACE "[][ \n]" "" dlrm_${key} "${value}")
endforeach()
configure_file(dlrm_v2.hpp.in dlrm_v2.hpp @ONLY)

add_library(bagjit_bench_common STATIC timing.cpp)
target_compile_features(bagjit_bench_common PUBLIC cxx_std_20)
target_include_directories(bagjit_bench_common PUBLIC . ${CMAKE_CURRENT_BINARY_DIR})
set_target_properties(bagjit_bench_common PROPERTIES POSITION_INDEPENDENT_CODE ON
                                                     CXX_VISIBILITY_PRESET hidden)
