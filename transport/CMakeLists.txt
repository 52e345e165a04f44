find_package(Boost 1.81 REQUIRED CONFIG)
find_package(PkgConfig REQUIRED)
find_package(OpenSSL 3 REQUIRED)

paceline_library(transport
  SOURCES
    acceptor.cpp address.cpp arena.cpp credentials.cpp credit_link.cpp handshake.cpp host_network.cpp interfaces.cpp
    key_exchange.cpp lane.cpp metrics_server.cpp negotiation.cpp secret.cpp socket_stream.cpp transport.cpp
    loop/poller.cpp loop/signal.cpp loop/spin_policy.cpp loop/time_source.cpp loop/watched_file.cpp
    tcp/congestion.cpp tcp/tcp_link.cpp tcp/tls_session.cpp
    verbs/cards.cpp verbs/gid.cpp verbs/offer.cpp verbs/pairing.cpp verbs/settings.cpp verbs/survey.cpp
    verbs/topology.cpp verbs/trial.cpp verbs/verbs_link.cpp verbs/verbs_upgrade.cpp
  PUBLIC paceline::base Boost::headers Threads::Threads
  PRIVATE OpenSSL::SSL)
target_compile_definitions(paceline_transport PRIVATE
  PACELINE_SHM=$<BOOL:${PACELINE_SHM}> PACELINE_VERBS=$<BOOL:${PACELINE_VERBS}>)

if(PACELINE_SHM)
  target_sources(paceline_transport PRIVATE shm/local_socket.cpp shm/shm_link.cpp shm/shm_upgrade.cpp)
endif()

if(PACELINE_VERBS)
  pkg_check_modules(rdma REQUIRED IMPORTED_TARGET libibverbs librdmacm)
  paceline_module(verbs
    SOURCES verbs/module/card.cpp verbs/module/cm_connector.cpp verbs/module/direct_connector.cpp
      verbs/module/domain.cpp verbs/module/provider.cpp verbs/module/queue_pair.cpp
    PRIVATE PkgConfig::rdma Threads::Threads ${CMAKE_DL_LIBS})
  add_dependencies(paceline_transport paceline_verbs)
endif()
