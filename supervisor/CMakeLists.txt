file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(rankrun_supervisor STATIC ${sources})
target_link_libraries(rankrun_supervisor PUBLIC rankrun_signals rankrun_rendezvous)
# They see every byte of a log, which at -Os takes twice as long.
set_source_files_properties(diagnose/log/phrase_finder.cc diagnose/log/log_line.cc
  diagnose/log/log_reader.cc diagnose/log/error_collector.cc
  PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O2>)
