find_package(GTest CONFIG REQUIRED)
find_path(RAPIDCHECK_INCLUDE_DIR rapidcheck.h REQUIRED)
find_library(RAPIDCHECK_LIBRARY rapidcheck REQUIRED)

file(GLOB_RECURSE unit_sources CONFIGURE_DEPENDS unit/*.cc)
add_executable(unit_tests ${unit_sources} fuzz/findings_test.cc fuzz/parsers.cc)
target_compile_options(unit_tests PRIVATE -O0)
set_source_files_properties(unit/supervisor/policy/detectors/forecast_test.cc PROPERTIES
  COMPILE_DEFINITIONS FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
target_include_directories(unit_tests SYSTEM PRIVATE "${RAPIDCHECK_INCLUDE_DIR}")
target_link_libraries(unit_tests PRIVATE rankrun_launcher GTest::gmock_main "${RAPIDCHECK_LIBRARY}")

if(RANKRUN_SANITIZE MATCHES fuzzer)
  add_executable(fuzz fuzz/parsers.cc)
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
  target_link_libraries(fuzz PRIVATE rankrun_launcher GTest::gtest)
endif()

# The stand-in driver is compiled against NVIDIA's own header, which checks its signatures.
find_path(NVML_INCLUDE_DIR nvml.h REQUIRED
  HINTS "${PROJECT_SOURCE_DIR}/.deps/test/targets/${CMAKE_SYSTEM_PROCESSOR}-linux/include"
        "${PROJECT_SOURCE_DIR}/.deps/test/targets/sbsa-linux/include")
foreach(variant current oldest)
  add_library(fake_nvml_${variant} SHARED fake_driver/fake_nvml.cc)
  target_include_directories(fake_nvml_${variant} PRIVATE "${PROJECT_SOURCE_DIR}")
  target_include_directories(fake_nvml_${variant} SYSTEM PRIVATE "${NVML_INCLUDE_DIR}")
  target_compile_options(fake_nvml_${variant} PRIVATE -fno-sanitize=all)
  target_link_options(fake_nvml_${variant} PRIVATE -fno-sanitize=all)
  if(NOT RANKRUN_SANITIZE)  # which brings its own operator new
    target_link_options(fake_nvml_${variant} PRIVATE -static-libstdc++ LINKER:--exclude-libs,ALL)
  endif()
  set_target_properties(fake_nvml_${variant} PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1
    LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/nvml_${variant}")
endforeach()
target_compile_definitions(fake_nvml_oldest PRIVATE ONLY_FIRST_VERSIONS)

add_library(fake_cuda SHARED fake_driver/fake_cuda.cc fake_driver/cuda_abi_check.cc)
target_include_directories(fake_cuda PRIVATE "${PROJECT_SOURCE_DIR}")
target_include_directories(fake_cuda SYSTEM PRIVATE "${NVML_INCLUDE_DIR}")
target_compile_options(fake_cuda PRIVATE -fno-sanitize=all "SHELL:-idirafter ${PROJECT_SOURCE_DIR}/.deps/test/include")
target_link_options(fake_cuda PRIVATE -fno-sanitize=all)
set_target_properties(fake_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1
  LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/cuda")

add_executable(unjournaled jobs/unjournaled.c)
target_link_options(unjournaled PRIVATE -static)
add_executable(sanitized jobs/unjournaled.c)
target_compile_options(sanitized PRIVATE -fsanitize=address)
target_link_options(sanitized PRIVATE -fsanitize=address)
add_executable(hog jobs/hog.c)
add_executable(chaos_rank jobs/chaos_rank.c)
add_executable(memory_tree jobs/memory_tree.c)
