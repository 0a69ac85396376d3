cmake_minimum_required(VERSION 3.22...3.31)
project(rankrun VERSION 0.2.0 LANGUAGES NONE)

include(dependencies.cmake)

option(RANKRUN_TESTS "Build the tests" OFF)
option(RANKRUN_WERROR "Treat warnings as errors" OFF)

set(RANKRUN_SANITIZE "" CACHE STRING "Sanitizers, as -fsanitize= takes them")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE -O2)
set(CMAKE_C_FLAGS_RELEASE -O2)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# Most of a build's time goes into library headers, which a batch of files reads only once.
option(CMAKE_UNITY_BUILD "Compile files in batches" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 20)
# GCC takes a batched file for a header, where a member of a private type would be a fault.
add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${CCACHE}")
endif()

# Designated initialisers leave members at their defaults on purpose.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -ffunction-sections)
if(RANKRUN_WERROR)
  add_compile_options(-Werror)
endif()

if(RANKRUN_SANITIZE)
  string(APPEND CMAKE_CXX_FLAGS " -O1 -g1 -D_GLIBCXX_ASSERTIONS -fsanitize=${RANKRUN_SANITIZE} -fno-sanitize-recover=all")
endif()

# What rankrun loads into ranks. The build tree mirrors an installation's lib/rankrun.
set(RANKRUN_SUPPORT_DIR "${PROJECT_BINARY_DIR}/lib/rankrun")

# Each folder may depend only on those before it.
add_subdirectory(base)
add_subdirectory(in_rank)
add_subdirectory(host)
add_subdirectory(signals)
add_subdirectory(rendezvous)
add_subdirectory(supervisor)
add_subdirectory(launcher)
# Their code runs seldom, and is most of the launcher's memory.
foreach(target rankrun_supervisor rankrun_launcher rankrun)
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-Os>)
endforeach()
if(NOT RANKRUN_SANITIZE)
  add_subdirectory(gpucheck)
endif()

include(packaging.cmake)

if(RANKRUN_TESTS)
  add_subdirectory(tests)
endif()
