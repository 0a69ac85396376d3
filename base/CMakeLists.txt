add_library(rankrun_base STATIC
  console.cc event_loop.cc fd.cc files.cc http.cc json.cc random.cc sha256.cc text.cc units.cc)
target_include_directories(rankrun_base PUBLIC "${PROJECT_SOURCE_DIR}")
target_compile_definitions(rankrun_base PUBLIC BOOST_ALL_NO_LIB)
target_link_libraries(rankrun_base PUBLIC Boost::headers fmt::fmt Threads::Threads)
