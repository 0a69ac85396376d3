add_library(rankrun_supervisor STATIC
  policy/attempt.cc
  policy/budget.cc
  policy/cause.cc
  policy/coordinator.cc
  policy/forecast.cc
  policy/memory_story.cc
  policy/job.cc
  policy/root_cause.cc
  policy/roster.cc
  policy/sequel.cc
  nodes/cluster.cc
  nodes/rank_store.cc
  nodes/roll_call.cc
  nodes/survey.cc
  cleanup/dead_runs.cc
  cleanup/janitor.cc
  cleanup/strays.cc
  cleanup/survivors.cc
  watch/gpu_watch.cc
  watch/leak_watch.cc
  watch/memory_watch.cc
  watch/node_guard.cc
  watch/watched_ranks.cc
  watch/rank_meter.cc
  watch/sampler.cc
  watch/vram_watch.cc
  watch/xid.cc
  keeper/channel.cc
  keeper/keeper.cc
  keeper/keeper_pool.cc
  logs/line_framer.cc
  logs/rank_logs.cc
  logs/tee.cc
  chronicle.cc
  closing_block.cc
  evidence.cc
  file_timer.cc
  preflight.cc
  rank_command.cc
  report.cc
  shm_advice.cc
  supervisor.cc)
target_link_libraries(rankrun_supervisor PUBLIC rankrun_signals rankrun_rendezvous)

configure_file(python/sitecustomize.py "${RANKRUN_SUPPORT_DIR}/python/sitecustomize.py" COPYONLY)
