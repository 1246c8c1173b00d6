# The C and C++ examples, against an installed Kiln: cmake -S examples -B build-examples -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.18)
project(kiln_examples LANGUAGES C CXX)
find_package(kiln REQUIRED)

add_executable(classify classify.c)
target_link_libraries(classify PRIVATE kiln::kiln)

add_executable(execute_v2 execute_v2.cpp)
target_compile_features(execute_v2 PRIVATE cxx_std_17)
target_link_libraries(execute_v2 PRIVATE kiln::kiln)

add_executable(tensorrt_program tensorrt_program.cpp)
target_link_libraries(tensorrt_program PRIVATE kiln::tensorrt)
option(WITH_CUDA "Keep tensorrt_program's buffers on the GPU" OFF)
if(WITH_CUDA)
    find_package(CUDAToolkit REQUIRED)
    target_compile_definitions(tensorrt_program PRIVATE WITH_CUDA)
    target_link_libraries(tensorrt_program PRIVATE CUDA::cudart)
endif()
