add_subdirectory(common)
add_subdirectory(cli)
add_subdirectory(growth)
add_subdirectory(serving)

if(BAGJIT_BUILD_PEERS)
  set(CMAKE_UNITY_BUILD OFF)  # what is inlined into a timed loop must not depend on its neighbours
  add_subdirectory(peers)
endif()
