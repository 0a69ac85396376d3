file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(rankrun_supervisor STATIC ${sources})
target_link_libraries(rankrun_supervisor PUBLIC rankrun_signals rankrun_rendezvous)
