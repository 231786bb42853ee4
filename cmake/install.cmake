# Installs the library with its headers, its CMake package and bagjit.pc.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/bagjit)
install(TARGETS bagjit EXPORT bagjit)
install(DIRECTORY include/bagjit TYPE INCLUDE)
install(FILES LICENSE third_party/NOTICES.md TYPE DOC)
install(EXPORT bagjit NAMESPACE bagjit:: FILE bagjit-config.cmake DESTINATION ${package_dir})
write_basic_package_version_file(bagjit-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/bagjit-config-version.cmake DESTINATION ${package_dir})

# Paths are relative to bagjit.pc, so that `cmake --install --prefix` gives a true file.
set(pc_dir ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig)
file(RELATIVE_PATH pc_includedir ${pc_dir} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
if(NOT BUILD_SHARED_LIBS)
  list(JOIN bagjit_link_items " " pc_link_items)
endif()
configure_file(cmake/bagjit.pc.in bagjit.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/bagjit.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
