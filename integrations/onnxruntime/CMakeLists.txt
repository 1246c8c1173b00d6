# The plugin execution provider for ONNX Runtime. It lies beside libkiln, and does not link to the host.
file(GLOB provider_sources CONFIGURE_DEPENDS *.c)
add_library(kiln_onnxruntime MODULE ${provider_sources})
target_link_libraries(kiln_onnxruntime PRIVATE kiln_base kiln)
# The library must keep to its own copy of base.
target_link_options(kiln_onnxruntime PRIVATE LINKER:--exclude-libs,ALL)
# The host's tensors may outlive the provider's registration, and still call its allocator.
target_link_options(kiln_onnxruntime PRIVATE LINKER:-z,nodelete)
set_target_properties(kiln_onnxruntime PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} INSTALL_RPATH "$ORIGIN")
install(TARGETS kiln_onnxruntime LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
