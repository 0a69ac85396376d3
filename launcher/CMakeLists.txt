file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "/main\\.cc$")
add_library(rankrun_launcher STATIC ${sources})
# CLI11 is slow to compile, and best done beside the rest.
set_source_files_properties(commands/run_subcommand.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(rankrun_launcher PUBLIC rankrun_supervisor PRIVATE CLI11::CLI11 "${YAML_CPP_LIBRARY}")
target_include_directories(rankrun_launcher SYSTEM PRIVATE "${YAML_CPP_INCLUDE_DIR}")

add_executable(rankrun main.cc)
target_compile_definitions(rankrun PRIVATE RANKRUN_VERSION="${PROJECT_VERSION}")
target_link_libraries(rankrun PRIVATE rankrun_launcher)
add_dependencies(rankrun rankrun_journal rankrun_agent_core rankrun_agent_flight_recorder)
# It can then be copied to a cluster, and starts in a third of the time. With `now`, keepers need
# not each look the same symbols up.
if(NOT RANKRUN_SANITIZE)
  target_sources(rankrun PRIVATE aligned_alloc.c)
  target_link_options(rankrun PRIVATE LINKER:--wrap=aligned_alloc -static-libstdc++ -static-libgcc LINKER:--gc-sections,--as-needed,-z,now)
endif()
set_target_properties(rankrun PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
