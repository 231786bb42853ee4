add_subdirectory(common)
add_subdirectory(cli)

if(BAGJIT_BUILD_PEERS)
  add_subdirectory(peers)
endif()
