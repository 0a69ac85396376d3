add_library(rankrun_rendezvous STATIC store.cc store_protocol.cc store_server.cc)
target_link_libraries(rankrun_rendezvous PUBLIC rankrun_host)
