# The backend for Triton Inference Server, which looks for it as kiln/libtriton_kiln.so and provides the calls it makes.
file(GLOB backend_sources CONFIGURE_DEPENDS *.c)
add_library(triton_kiln MODULE ${backend_sources})
target_link_libraries(triton_kiln PRIVATE kiln_base kiln)
# The library must keep to its own copy of base.
target_link_options(triton_kiln PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(triton_kiln PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/triton/kiln INSTALL_RPATH "$ORIGIN/../..")
install(TARGETS triton_kiln LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/triton/kiln)
