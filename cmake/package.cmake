# Installs the C++ library as a CMake package: find_package(csakit), then link csakit::csakit.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/csakit)
install(TARGETS csakit EXPORT csakit)
install(DIRECTORY include/csakit TYPE INCLUDE)
install(EXPORT csakit NAMESPACE csakit:: FILE csakit-config.cmake DESTINATION ${package_dir})
write_basic_package_version_file(csakit-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/csakit-config-version.cmake DESTINATION ${package_dir})
