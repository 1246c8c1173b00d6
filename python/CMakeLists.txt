# The package kilnrt. In a build tree it is laid out under python/, with links to its sources.
file(GLOB native_sources CONFIGURE_DEPENDS native/*.c)
add_library(kilnrt_native MODULE ${native_sources})
target_include_directories(kilnrt_native SYSTEM PRIVATE ${Python_INCLUDE_DIRS})
target_compile_definitions(kilnrt_native PRIVATE Py_LIMITED_API=0x030B0000)
target_link_libraries(kilnrt_native PRIVATE kiln kiln_tensorrt)
set_target_properties(kilnrt_native PROPERTIES
    PREFIX "" OUTPUT_NAME _native SUFFIX .abi3.so LIBRARY_OUTPUT_DIRECTORY kilnrt INSTALL_RPATH "$ORIGIN/lib")

if(SKBUILD)
    install(TARGETS kilnrt_native LIBRARY DESTINATION .)
else()
    file(GLOB package_files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} kilnrt/[a-z]* kilnrt/_*.py* kilnrt/_compat)
    file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/kilnrt)
    foreach(name IN LISTS package_files)
        file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${name} ${CMAKE_CURRENT_BINARY_DIR}/${name} SYMBOLIC)
    endforeach()
    # So that torch.compile finds its backend here too. Under the package's own name, pip would take it for installed.
    file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/kilnrt_build_tree.dist-info/METADATA
         "Metadata-Version: 2.1\nName: kilnrt-build-tree\nVersion: ${PROJECT_VERSION}\n")
    file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/kilnrt_build_tree.dist-info/entry_points.txt
         "[torch_dynamo_backends]\nkiln = kilnrt.torch:backend\n")
endif()
