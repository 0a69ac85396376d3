file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(rankrun_rendezvous STATIC ${sources})
target_link_libraries(rankrun_rendezvous PUBLIC rankrun_host)
