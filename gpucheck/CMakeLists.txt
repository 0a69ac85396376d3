# The only program that uses the CUDA runtime and NCCL. It loads the job's own, and has no kernels.
add_executable(gpucheck cuda_libraries.cc gpucheck.cc store_client.cc)
target_link_libraries(gpucheck PRIVATE rankrun_host ${CMAKE_DL_LIBS})
target_link_options(gpucheck PRIVATE -static-libstdc++ -static-libgcc LINKER:--gc-sections,--as-needed,--exclude-libs,ALL)
set_target_properties(gpucheck PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${RANKRUN_SUPPORT_DIR}")
