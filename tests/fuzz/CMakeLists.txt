# Each harness is a program that replays the files that it is given or, with KILN_FUZZ, a libFuzzer fuzzer: see fuzz.py.
option(KILN_FUZZ "Link the harnesses in tests/fuzz with libFuzzer" OFF)
if(KILN_FUZZ)
    # The unrolled vector code takes minutes to compile with every check. Only its portable form is fuzzed.
    file(GLOB vector_code ${PROJECT_SOURCE_DIR}/src/cpu/simd/*.c)
    set_source_files_properties(${vector_code} DIRECTORY ${PROJECT_SOURCE_DIR} PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)
    set_source_files_properties(${PROJECT_SOURCE_DIR}/src/cpu/simd/portable.c DIRECTORY ${PROJECT_SOURCE_DIR}
                                PROPERTIES COMPILE_OPTIONS -fno-sanitize=fuzzer-no-link,undefined)
endif()

function(add_harness name library)
    add_executable(fuzz_${name} EXCLUDE_FROM_ALL ${name}.c ${ARGN})
    target_link_libraries(fuzz_${name} PRIVATE ${library} m)
    target_include_directories(fuzz_${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
    if(KILN_FUZZ)
        target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
    else()
        target_sources(fuzz_${name} PRIVATE replay.c)
    endif()
    add_dependencies(unit_tests fuzz_${name})
endfunction()

add_harness(model kiln_internal harness.c)
add_harness(network kiln_internal harness.c)
add_harness(generator kiln_internal harness.c)
add_harness(engine kiln_internal harness.c)
add_harness(calibration kiln_internal harness.c)

set(readers console files host_tensor support values formats/npy formats/tensor_proto formats/zip)
list(TRANSFORM readers REPLACE ".+" ${PROJECT_SOURCE_DIR}/src/cli/\\0.c)
add_harness(arrays "kiln_base;kiln;ZLIB::ZLIB" harness.c ${readers})
