# Unit tests reach inside the library, so they link it statically. Each is one file, run by test_unit.py.
add_library(kiln_internal STATIC EXCLUDE_FROM_ALL)
target_link_libraries(kiln_internal PUBLIC kiln_objects)
add_custom_target(unit_tests)
file(GLOB unit_tests CONFIGURE_DEPENDS unit/test_*.c)
foreach(source IN LISTS unit_tests)
    get_filename_component(name ${source} NAME_WE)
    add_executable(${name} EXCLUDE_FROM_ALL ${source})
    target_link_libraries(${name} PRIVATE kiln_internal)
    set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/unit)
    add_dependencies(unit_tests ${name})
endforeach()

add_subdirectory(double ${PROJECT_BINARY_DIR}/double)

add_subdirectory(fuzz)
