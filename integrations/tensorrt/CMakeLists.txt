# TensorRT's API over Kiln's: the library that <NvInfer.h> and kilnrt.tensorrt share.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_library(kiln_tensorrt SHARED ${sources})
add_library(kiln::tensorrt ALIAS kiln_tensorrt)
target_link_libraries(kiln_tensorrt PRIVATE kiln_base PUBLIC kiln)
target_link_options(kiln_tensorrt PRIVATE LINKER:--exclude-libs,ALL)
target_include_directories(kiln_tensorrt PRIVATE . PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
set_target_properties(kiln_tensorrt PROPERTIES
    EXPORT_NAME tensorrt LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} INSTALL_RPATH "$ORIGIN")
if(NOT SKBUILD)
    # The interface between the headers and the library holds for one version.
    set_target_properties(kiln_tensorrt PROPERTIES VERSION ${PROJECT_VERSION})
endif()

# The headers get a folder of their own, so that they hide TensorRT's only from programs that ask for them.
set(headers ${CMAKE_INSTALL_INCLUDEDIR}/kiln-tensorrt)
install(TARGETS kiln_tensorrt EXPORT kiln INCLUDES DESTINATION ${headers})
install(DIRECTORY include/ DESTINATION ${headers})
configure_file(kiln-tensorrt.pc.in kiln-tensorrt.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/kiln-tensorrt.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
