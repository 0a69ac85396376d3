# What is installed, and the packages. rankrun finds lib/rankrun beside its own folder, so any prefix
# can be moved.

set(share "${PROJECT_BINARY_DIR}/share")
file(MAKE_DIRECTORY "${share}/man/man1" "${share}/bash-completion/completions" "${share}/zsh/site-functions")
add_custom_command(OUTPUT "${share}/man/man1/rankrun.1" DEPENDS rankrun VERBATIM
  COMMAND rankrun --print-manual > "${share}/man/man1/rankrun.1"
  COMMAND rankrun --print-completion bash > "${share}/bash-completion/completions/rankrun"
  COMMAND rankrun --print-completion zsh > "${share}/zsh/site-functions/_rankrun")
add_custom_target(manual ALL DEPENDS "${share}/man/man1/rankrun.1")

# A wheel's scripts go beside the environment's Python, and its data into that environment's prefix.
set(programs bin)
set(data .)
if(SKBUILD)
  set(programs "${SKBUILD_SCRIPTS_DIR}")
  set(data "${SKBUILD_DATA_DIR}")
endif()
install(TARGETS rankrun RUNTIME DESTINATION "${programs}")
install(DIRECTORY "${RANKRUN_SUPPORT_DIR}" DESTINATION "${data}/lib" USE_SOURCE_PERMISSIONS
  PATTERN __pycache__ EXCLUDE)
install(DIRECTORY "${share}" DESTINATION "${data}")
install(DIRECTORY docs configs examples DESTINATION "${data}/share/doc/rankrun" USE_SOURCE_PERMISSIONS
  PATTERN __pycache__ EXCLUDE)

set(CPACK_GENERATOR DEB TGZ)
set(CPACK_PACKAGE_FILE_NAME "rankrun-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR}")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Runs PyTorch jobs as torchrun does, and leaves nothing behind")
set(CPACK_PACKAGE_DESCRIPTION "It holds each rank to a memory budget and explains every death.")
set(CPACK_PACKAGE_CONTACT "The rankrun project")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
execute_process(COMMAND getconf GNU_LIBC_VERSION OUTPUT_VARIABLE glibc OUTPUT_STRIP_TRAILING_WHITESPACE)
string(REPLACE "glibc " "" glibc "${glibc}")
set(CPACK_DEBIAN_PACKAGE_DEPENDS "libc6 (>= ${glibc})")
include(CPack)
