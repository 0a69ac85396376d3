# It is compiled against NVIDIA's own headers, which check its signatures.
set(conda "${PROJECT_SOURCE_DIR}/.deps/test")
find_path(CUDA_INCLUDE_DIR nvml.h REQUIRED NO_DEFAULT_PATH
  PATHS "${conda}/targets/${CMAKE_SYSTEM_PROCESSOR}-linux/include" "${conda}/targets/sbsa-linux/include")
include_directories("${PROJECT_SOURCE_DIR}")
include_directories(SYSTEM "${CUDA_INCLUDE_DIR}")
add_compile_options(-O1 -fno-sanitize=all "SHELL:-idirafter ${conda}/include")
add_link_options(-fno-sanitize=all)
if(NOT RANKRUN_SANITIZE)  # which brings its own operator new
  add_link_options(-static-libstdc++)
endif()
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

function(driver_library target name folder exports)
  add_library(${target} SHARED ${ARGN})
  target_link_options(${target} PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/${exports}")
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} SOVERSION 1
    LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/${folder}")
endfunction()

add_library(simgpu_abi_check OBJECT abi_check.cc)
add_library(simgpu_node OBJECT node.cc)
add_library(simgpu_nvml OBJECT nvml.cc)
set(node $<TARGET_OBJECTS:simgpu_node>)
driver_library(simgpu_current_nvml nvidia-ml . exports.map ${node} $<TARGET_OBJECTS:simgpu_nvml>)
driver_library(simgpu_oldest_nvml nvidia-ml oldest oldest_nvml.map ${node} $<TARGET_OBJECTS:simgpu_nvml>)
file(GLOB sources CONFIGURE_DEPENDS cuda/*.cc nccl/*.cc)
driver_library(simgpu_cuda cuda . exports.map ${node} ${sources})
