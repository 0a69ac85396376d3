file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(rankrun_host STATIC ${sources})
target_link_libraries(rankrun_host PUBLIC rankrun_base PRIVATE ${CMAKE_DL_LIBS})
target_include_directories(rankrun_host SYSTEM PRIVATE "${OPENSSL_INCLUDE_DIR}")
# The kernel's TCP header clashes with libc's, and Boost.Process is configured by a macro.
set_source_files_properties(process/activity.cc process/spawn.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
if(TARGET Boost::process)
  target_link_libraries(rankrun_host PRIVATE Boost::process)
endif()
