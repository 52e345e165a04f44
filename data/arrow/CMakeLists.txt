find_package(nlohmann_json REQUIRED CONFIG)

paceline_module(arrow
  SOURCES batch_client.cpp batch_server.cpp batch_streams.cpp columns.cpp module.cpp table_file.cpp
  PRIVATE paceline::readers paceline::transport arrow_libraries nlohmann_json::nlohmann_json)
add_dependencies(optional_modules paceline_arrow)
