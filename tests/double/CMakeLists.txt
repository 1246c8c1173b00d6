# The test double of the CUDA driver and NVRTC. KILN_CUDA_LIBRARIES=<build>/double makes Kiln use it.
find_program(KILN_DOUBLE_COMPILER NAMES g++ clang++ c++)
if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64" OR NOT KILN_DOUBLE_COMPILER)
    message(STATUS "The test double of the driver needs x86-64 and a C++ compiler, so it is not built")
    return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(kiln_double SHARED ${sources})
target_include_directories(kiln_double PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(kiln_double PRIVATE DOUBLE_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}"
                                               DOUBLE_COMPILER="${KILN_DOUBLE_COMPILER}")
# Sanitizers and shadow stacks do not follow its fibers.
target_compile_options(kiln_double PRIVATE -O2 -fno-sanitize=all -fcf-protection=none)
target_link_libraries(kiln_double PRIVATE Threads::Threads m ${CMAKE_DL_LIBS})
target_link_options(kiln_double PRIVATE -Wl,-Bsymbolic-functions)
set_target_properties(kiln_double PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
# It keeps its own soname, so that nothing else in the process, such as PyTorch, takes it for the driver.
foreach(name libcuda.so.1 libnvrtc.so.13 libnvidia-ml.so.1 libcublasLt.so.13)
    file(CREATE_LINK libkiln_double.so ${CMAKE_CURRENT_BINARY_DIR}/${name} SYMBOLIC)
endforeach()
