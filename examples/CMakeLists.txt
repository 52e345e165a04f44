add_executable(fit_line fit_line.cpp)
target_link_libraries(fit_line PRIVATE paceline::runtime)
set_target_properties(fit_line PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/examples)

add_test(NAME examples.fit_line COMMAND fit_line)
set_tests_properties(examples.fit_line PROPERTIES PASS_REGULAR_EXPRESSION "^y = 3.00 x \\+ 1.00\n$")

add_library(forgetful MODULE forgetful.cpp)
target_include_directories(forgetful PRIVATE ${PROJECT_SOURCE_DIR}/runtime/consistency/include)
