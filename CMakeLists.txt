cmake_minimum_required(VERSION 3.18)
file(STRINGS include/kiln/kiln.h version REGEX "#define KILN_VERSION ")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS include/kiln/kiln.h)
string(REGEX MATCH "[0-9.]+" version "${version}")
project(kiln VERSION ${version} DESCRIPTION "An inference compiler and runtime for ONNX models" LANGUAGES C)

if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers -Werror=implicit-function-declaration
                    -fno-math-errno -fno-strict-aliasing)
add_compile_definitions(_GNU_SOURCE)
find_package(Threads REQUIRED)
find_package(ZLIB)
if(NOT ZLIB_FOUND)
    message(FATAL_ERROR "Kiln needs zlib and its header (on Debian: apt install zlib1g-dev; on Fedora: dnf install zlib-devel).")
endif()

file(GLOB_RECURSE library_files CONFIGURE_DEPENDS src/*.c src/*.h src/*.cu src/*.cuh)
list(FILTER library_files EXCLUDE REGEX "/src/cli/")
set(library_sources ${library_files})
list(FILTER library_sources INCLUDE REGEX "\\.c$")
list(FILTER library_sources EXCLUDE REGEX "/src/base/")

# The library and the command each link a copy of this.
file(GLOB base_sources CONFIGURE_DEPENDS src/base/*.c)
add_library(kiln_base STATIC ${base_sources})
target_include_directories(kiln_base PUBLIC include src)
target_link_libraries(kiln_base PUBLIC Threads::Threads m)

add_custom_command(
    OUTPUT embedded.c
    COMMAND ${CMAKE_COMMAND} -DSOURCE_DIR=${PROJECT_SOURCE_DIR}/src -DOUTPUT=embedded.c -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
    DEPENDS ${library_files} cmake/embed.cmake
    COMMENT "Embedding the GPU kernels")

add_library(kiln_objects OBJECT ${library_sources} embedded.c)
target_link_libraries(kiln_objects PUBLIC kiln_base ${CMAKE_DL_LIBS})

add_library(kiln SHARED)
add_library(kiln::kiln ALIAS kiln)
target_link_libraries(kiln PRIVATE kiln_objects)
# The thread pool outlives every engine, so dlclose must leave its code in place.
target_link_options(kiln PRIVATE LINKER:-z,nodelete)
# Run as a program, the library compiles kernels for the process that started it.
target_link_options(kiln PRIVATE LINKER:-e,compile_worker_main)
target_include_directories(kiln PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)

add_custom_command(
    OUTPUT inspect_page.c
    COMMAND ${CMAKE_COMMAND} -DINPUT=${PROJECT_SOURCE_DIR}/src/cli/commands/inspect.html -DOUTPUT=inspect_page.c
            -P ${PROJECT_SOURCE_DIR}/cmake/embed_page.cmake
    DEPENDS src/cli/commands/inspect.html cmake/embed_page.cmake)
file(GLOB_RECURSE command_sources CONFIGURE_DEPENDS src/cli/*.c)
add_executable(kiln_command ${command_sources} inspect_page.c)
target_link_libraries(kiln_command PRIVATE kiln_base kiln ZLIB::ZLIB)
# The library must keep to its own copy of base.
target_link_options(kiln_command PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(kiln_command PROPERTIES OUTPUT_NAME kiln)

include(cmake/install.cmake)

# Each host's integration is a library of its own, over the public API.
file(GLOB integrations CONFIGURE_DEPENDS integrations/*/CMakeLists.txt)
foreach(integration IN LISTS integrations)
    get_filename_component(folder ${integration} DIRECTORY)
    add_subdirectory(${folder})
endforeach()

find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
if(Python_FOUND)
    add_subdirectory(python)
elseif(SKBUILD)
    message(FATAL_ERROR "The package kilnrt needs Python's headers (on Debian: apt install python3-dev).")
endif()

if(NOT SKBUILD)
    add_subdirectory(tests)
endif()
