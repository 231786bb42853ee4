add_subdirectory(common)
add_subdirectory(cli)
add_subdirectory(growth)
add_subdirectory(serving)

if(BAGJIT_BUILD_PEERS)
  add_subdirectory(peers)
endif()
