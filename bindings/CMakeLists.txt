find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND ${Python_EXECUTABLE} -m tvm_ffi.config --cmakedir
  OUTPUT_VARIABLE tvm_ffi_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(tvm_ffi CONFIG REQUIRED)

add_library(csakit_ffi MODULE module.cc)
target_link_libraries(csakit_ffi PRIVATE csakit csakit_settings tvm_ffi::shared)
set_target_properties(csakit_ffi PROPERTIES INSTALL_RPATH $ORIGIN)
install(TARGETS csakit csakit_ffi DESTINATION csakit/lib)
