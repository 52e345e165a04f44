# What cmake --install copies, and the Debian package that CPack makes of it.
include(CMakePackageConfigHelpers)

# Always lib/, since that is where a program looks for the modules.
set(libraries base kernels transport consistency telemetry report runtime)
list(TRANSFORM libraries PREPEND paceline_)
install(TARGETS ${libraries} EXPORT paceline ARCHIVE DESTINATION lib/paceline INCLUDES DESTINATION include)
target_link_options(paceline_base INTERFACE "$<INSTALL_INTERFACE:LINKER:-rpath,$<INSTALL_PREFIX>/lib/paceline>")
foreach(folder base transport runtime runtime/consistency)
  install(DIRECTORY ${folder}/include/paceline DESTINATION include)
endforeach()

install(EXPORT paceline NAMESPACE paceline:: FILE paceline-targets.cmake DESTINATION lib/cmake/paceline)
find_package(Boost REQUIRED CONFIG)
configure_file(cmake/paceline-config.cmake.in paceline-config.cmake @ONLY)
write_basic_package_version_file(paceline-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/paceline-config.cmake ${PROJECT_BINARY_DIR}/paceline-config-version.cmake
  DESTINATION lib/cmake/paceline)

# Libraries from outside the system's folders, as of conda or CUDA, are still found afterwards.
foreach(target paceline paceline_arrow paceline_verbs paceline_cuda paceline_cudnn)
  if(TARGET ${target})
    set_target_properties(${target} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
    install(TARGETS ${target} RUNTIME DESTINATION bin LIBRARY DESTINATION lib/paceline)
  endif()
endforeach()

if(TARGET paceline_arrow AND NOT arrow_FOUND)  # The wheel's libraries go along, so that build/ may be deleted.
  set_target_properties(paceline_arrow PROPERTIES INSTALL_RPATH $ORIGIN INSTALL_RPATH_USE_LINK_PATH OFF)
  install(FILES ${wheels_libraries} DESTINATION lib/paceline)
  file(GLOB arrows_licences ${fetched}/pyarrow-*.dist-info/licenses/*)
  install(FILES ${arrows_licences} DESTINATION share/doc/paceline/licences/arrow)
endif()

install(DIRECTORY conf DESTINATION share/paceline)
install(FILES README.md DESTINATION share/doc/paceline)
install(FILES LICENSE DESTINATION share/doc/paceline RENAME copyright)
install(DIRECTORY docs examples DESTINATION share/doc/paceline PATTERN __pycache__ EXCLUDE)

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The Paceline developers" CACHE STRING "The Debian package's maintainer")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "parameter-server runtime for distributed deep learning")
set(CPACK_PACKAGE_DESCRIPTION "The paceline command, its job files, and the C++ library with its CMake package.")
set(CPACK_INSTALLED_DIRECTORIES ${PROJECT_BINARY_DIR}/licences usr/share/doc/paceline/licences)  # From `make package`.
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "dataset-fashion-mnist, fortunes, ibverbs-providers")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "cmake, pkg-config, libboost${Boost_VERSION_MAJOR}.${Boost_VERSION_MINOR}-dev, \
libfmt-dev, libhwy-dev, libssl-dev, libxxhash-dev")
include(CPack)
