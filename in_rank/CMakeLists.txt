# Loaded into every process of a job: plain C, with nothing but libc.
add_library(rankrun_journal MODULE journal/exec_hooks.c journal/hooks.c journal/recorder.c
  journal/save_hooks.c journal/saves.c journal/output_hooks.c)
target_include_directories(rankrun_journal PRIVATE "${PROJECT_SOURCE_DIR}")
target_compile_definitions(rankrun_journal PRIVATE _GNU_SOURCE)
# Fortified headers define open() inline, which would clash with the hook.
target_compile_options(rankrun_journal PRIVATE -fvisibility=hidden -U_FORTIFY_SOURCE -Wp,-U_FORTIFY_SOURCE -fno-sanitize=all)
# Before glibc 2.34 the hooked functions are in these libraries, and must be in the global scope.
target_link_options(rankrun_journal PRIVATE LINKER:--no-as-needed,-z,now -fno-sanitize=all)
target_link_libraries(rankrun_journal PRIVATE rt pthread ${CMAKE_DL_LIBS})
set_target_properties(rankrun_journal PROPERTIES OUTPUT_NAME rankrun-journal
  LIBRARY_OUTPUT_DIRECTORY "${RANKRUN_SUPPORT_DIR}" SKIP_BUILD_RPATH ON UNITY_BUILD OFF)

# Loaded by python/agent/__init__.py. Python's symbols come from the process.
add_library(rankrun_agent_core MODULE agent_core/crashes.c agent_core/link.c agent_core/module.c
  agent_core/steps.c agent_core/taps.c agent_core/thread.c agent_core/turn.c)
# Loaded only beside PyTorch, which brings libstdc++.
add_library(rankrun_agent_flight_recorder MODULE flight_recorder/reader.cc)
foreach(name core flight_recorder)
  set(target rankrun_agent_${name})
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}")
  target_compile_definitions(${target} PRIVATE _GNU_SOURCE)
  target_compile_options(${target} PRIVATE -fvisibility=hidden -fno-sanitize=all -U_GLIBCXX_ASSERTIONS)
  target_link_options(${target} PRIVATE -fno-sanitize=all)
  target_link_libraries(${target} PRIVATE pthread ${CMAKE_DL_LIBS})
  set_target_properties(${target} PROPERTIES PREFIX "" OUTPUT_NAME ${name}
    LIBRARY_OUTPUT_DIRECTORY "${RANKRUN_SUPPORT_DIR}/python/agent" SKIP_BUILD_RPATH ON UNITY_BUILD OFF)
endforeach()

file(GLOB agent RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" CONFIGURE_DEPENDS python/agent/*.py)
foreach(file python/sitecustomize.py python/warm_children.py ${agent})
  configure_file(${file} "${RANKRUN_SUPPORT_DIR}/${file}" COPYONLY)
endforeach()
configure_file(python/auto_preload.py "${RANKRUN_SUPPORT_DIR}/auto_preload.py" COPYONLY)
configure_file(python/warm_start.py "${RANKRUN_SUPPORT_DIR}/warm_start.py" COPYONLY)
