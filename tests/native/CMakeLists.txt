# What Python cannot reach: the format headers, and the library as a C++ caller sees it.
find_package(GTest QUIET)
if(NOT GTest_FOUND)
  if(NOT "$ENV{CI}" STREQUAL "")
    message(FATAL_ERROR "The C++ tests need GoogleTest (Debian: libgtest-dev)")
  endif()
  message(WARNING "Skipping the C++ tests: GoogleTest was not found (Debian: libgtest-dev)")
  # A quiet build hides the warning, so ctest reports the skip too.
  add_test(NAME needs_googletest COMMAND ${CMAKE_COMMAND} -E echo "Skipped: GoogleTest was not found")
  set_tests_properties(needs_googletest PROPERTIES SKIP_REGULAR_EXPRESSION "Skipped")
  return()
endif()

add_executable(numbers_test numbers_test.cc)
target_link_libraries(numbers_test PRIVATE csakit_settings GTest::gtest_main)
add_test(NAME numbers COMMAND numbers_test)

add_executable(gpu_code_test gpu_code_test.cc)
target_link_libraries(gpu_code_test PRIVATE csakit_settings GTest::gtest_main)
add_test(NAME gpu_code COMMAND gpu_code_test)

# Without csakit_settings, so that it sees only the public headers.
add_executable(caller_test caller_test.cc)
target_link_libraries(caller_test PRIVATE csakit::csakit GTest::gtest_main)
set_target_properties(caller_test PROPERTIES BUILD_WITH_INSTALL_RPATH OFF)
add_test(NAME caller COMMAND caller_test)
