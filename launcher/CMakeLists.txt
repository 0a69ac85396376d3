add_library(rankrun_launcher STATIC
  inspect/growth.cc inspect/plot.cc inspect/recorded_run.cc inspect/report.cc inspect/report_page.cc
  inspect/running_jobs.cc inspect/stacks.cc inspect/status.cc inspect/status_view.cc
  job_file/job_file.cc job_file/schema.cc job_file/yaml.cc
  slurm/defaults.cc slurm/job_record.cc slurm/node_list.cc slurm/requeue.cc slurm/srun_line.cc slurm/step.cc
  slurm/wrapper.cc slurm/wrapper_link.cc
  clean.cc clean_report.cc doctor.cc subcommand.cc
  command_line.cc completion.cc devices.cc dry_run.cc help.cc manual.cc options.cc
  resolve.cc resolve_nodes.cc settings.cc values.cc)
target_link_libraries(rankrun_launcher PUBLIC rankrun_supervisor PRIVATE CLI11::CLI11 "${YAML_CPP_LIBRARY}")
target_include_directories(rankrun_launcher SYSTEM PRIVATE "${YAML_CPP_INCLUDE_DIR}")

add_executable(rankrun main.cc)
target_compile_definitions(rankrun PRIVATE RANKRUN_VERSION="${PROJECT_VERSION}")
target_link_libraries(rankrun PRIVATE rankrun_launcher)
add_dependencies(rankrun rankrun_journal)
# It can then be copied to a cluster, and starts in a third of the time. With `now`, keepers need
# not each look the same symbols up.
if(NOT RANKRUN_SANITIZE)
  target_link_options(rankrun PRIVATE -static-libstdc++ -static-libgcc LINKER:--gc-sections,--as-needed,-z,now)
endif()
set_target_properties(rankrun PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
