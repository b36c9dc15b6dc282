cmake_minimum_required(VERSION 3.18)
project(tensmith LANGUAGES C)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra)
find_package(Threads REQUIRED)

# The runtime, which needs no Python.
add_library(tensmith_runtime STATIC
  runtime/native/features.c
  runtime/native/memory.c
  runtime/native/pool.c
  runtime/native/processors.c
  runtime/native/program.c
  runtime/native/session.c)
target_compile_definitions(tensmith_runtime PUBLIC _GNU_SOURCE=1)
target_include_directories(tensmith_runtime PUBLIC runtime/native)
# Code for a CPU without FMA calls libm.
target_link_libraries(tensmith_runtime PUBLIC Threads::Threads m)

# Its CPython extension, when pip is building the wheel.
if(SKBUILD)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module NumPy)
  python_add_library(_native MODULE WITH_SOABI runtime/native/extension.c)
  target_link_libraries(_native PRIVATE tensmith_runtime Python::NumPy)
  install(TARGETS _native DESTINATION tensmith_runtime)
endif()
