add_library(rankrun_host STATIC
  ipc/claims.cc ipc/inode_set.cc ipc/journal.cc ipc/object.cc ipc/sweep.cc ipc/unrecorded.cc
  activity.cc command.cc dialer.cc lobby.cc local_socket.cc request_server.cc tls.cc
  cuda_driver.cc environment.cc gpu.cc gpu_probe.cc holders.cc installation.cc kernel_features.cc mappings.cc net.cc numa.cc nvml.cc
  memory_pools.cc process_memory.cc rank_cgroups.cc
  left_running.cc process.cc process_tag.cc run_folder.cc run_record.cc spawn.cc)
target_link_libraries(rankrun_host PUBLIC rankrun_base PRIVATE ${CMAKE_DL_LIBS})
target_include_directories(rankrun_host SYSTEM PRIVATE "${OPENSSL_INCLUDE_DIR}")
# The kernel's TCP header clashes with libc's, and Boost.Process is configured by a macro.
set_source_files_properties(activity.cc spawn.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
if(TARGET Boost::process)
  target_link_libraries(rankrun_host PRIVATE Boost::process)
endif()

# Loaded into every process of a job: plain C, with nothing but libc.
add_library(rankrun_journal MODULE preload/exec_hooks.c preload/hooks.c preload/recorder.c)
target_include_directories(rankrun_journal PRIVATE "${PROJECT_SOURCE_DIR}")
target_compile_definitions(rankrun_journal PRIVATE _GNU_SOURCE)
# Fortified headers define open() inline, which would clash with the hook.
target_compile_options(rankrun_journal PRIVATE -fvisibility=hidden -U_FORTIFY_SOURCE -Wp,-U_FORTIFY_SOURCE -fno-sanitize=all)
# Before glibc 2.34 the hooked functions are in these libraries, and must be in the global scope.
target_link_options(rankrun_journal PRIVATE LINKER:--no-as-needed,-z,now -fno-sanitize=all)
target_link_libraries(rankrun_journal PRIVATE rt pthread ${CMAKE_DL_LIBS})
set_target_properties(rankrun_journal PROPERTIES OUTPUT_NAME rankrun-journal
  LIBRARY_OUTPUT_DIRECTORY "${RANKRUN_SUPPORT_DIR}" SKIP_BUILD_RPATH ON UNITY_BUILD OFF)
