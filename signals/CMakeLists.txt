add_library(rankrun_signals STATIC inbox.cc isolation.cc names.cc reaper.cc router.cc startup_guard.cc tree.cc)
target_link_libraries(rankrun_signals PUBLIC rankrun_host)
