add_library(rankrun_base STATIC
  console.cc event_loop.cc fd.cc files.cc format.cc http.cc json.cc macros.cc random.cc
  sha256.cc text.cc thread.cc units.cc)
# Asio, Beast and Boost.JSON are slow to compile, and best done side by side.
set_source_files_properties(event_loop.cc http.cc json.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(rankrun_base PUBLIC "${PROJECT_SOURCE_DIR}")
target_compile_definitions(rankrun_base PUBLIC BOOST_ALL_NO_LIB)
target_include_directories(rankrun_base SYSTEM PUBLIC
  $<TARGET_PROPERTY:fmt::fmt,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(rankrun_base PUBLIC Boost::headers Threads::Threads PRIVATE "${MBEDCRYPTO_LIBRARY}")
target_include_directories(rankrun_base SYSTEM PRIVATE "${MBEDTLS_INCLUDE_DIR}")
