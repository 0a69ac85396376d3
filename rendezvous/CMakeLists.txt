add_library(rankrun_rendezvous STATIC
  builtin/builtin_meeting.cc builtin/frames.cc builtin/handover_note.cc builtin/hub.cc builtin/link.cc builtin/listing.cc
  builtin/signpost.cc builtin/spoke.cc
  etcd/etcd_call.cc etcd/etcd_meeting.cc etcd/etcd_session.cc etcd/long_mail.cc
  meeting.cc membership.cc persistence.cc
  store.cc store_protocol.cc store_server.cc store_thread.cc)
target_link_libraries(rankrun_rendezvous PUBLIC rankrun_host)
