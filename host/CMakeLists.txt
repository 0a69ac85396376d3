add_library(rankrun_host STATIC
  environment.cc gpu.cc gpu_probe.cc installation.cc net.cc numa.cc nvml.cc process.cc
  process_tag.cc run_folder.cc spawn.cc)
target_link_libraries(rankrun_host PUBLIC rankrun_base PRIVATE ${CMAKE_DL_LIBS})
if(TARGET Boost::process)
  target_link_libraries(rankrun_host PRIVATE Boost::process)
endif()
