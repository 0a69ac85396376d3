find_package(GTest CONFIG REQUIRED)
find_path(RAPIDCHECK_INCLUDE_DIR rapidcheck.h REQUIRED)
find_library(RAPIDCHECK_LIBRARY rapidcheck REQUIRED)

file(GLOB_RECURSE unit_sources CONFIGURE_DEPENDS unit/*.cc)
add_executable(unit_tests ${unit_sources} fuzz/findings_test.cc fuzz/parsers.cc)
target_compile_options(unit_tests PRIVATE -O0)
set_source_files_properties(unit/supervisor/diagnose/memory/forecast_test.cc PROPERTIES
  COMPILE_DEFINITIONS FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
target_include_directories(unit_tests SYSTEM PRIVATE "${RAPIDCHECK_INCLUDE_DIR}")
target_link_libraries(unit_tests PRIVATE rankrun_launcher GTest::gmock_main "${RAPIDCHECK_LIBRARY}")

if(RANKRUN_SANITIZE MATCHES fuzzer)
  add_executable(fuzz fuzz/parsers.cc)
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
  target_link_libraries(fuzz PRIVATE rankrun_launcher GTest::gtest)
endif()

add_subdirectory(simgpu)

add_executable(unjournaled jobs/unjournaled.c)
target_link_options(unjournaled PRIVATE -static)
add_executable(sanitized jobs/unjournaled.c)
target_compile_options(sanitized PRIVATE -fsanitize=address)
target_link_options(sanitized PRIVATE -fsanitize=address)
add_executable(hog jobs/hog.c)
add_executable(chaos_rank jobs/chaos_rank.c)
add_executable(memory_tree jobs/memory_tree.c)
add_executable(last_words jobs/last_words.cc)
