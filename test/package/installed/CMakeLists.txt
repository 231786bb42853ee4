# A user's project, in one language, against an installed bagjit.
cmake_minimum_required(VERSION 3.25)
project(server LANGUAGES ${LANGUAGE})
add_executable(server ${SOURCE})

find_package(bagjit 0.1 REQUIRED)
target_link_libraries(server PRIVATE bagjit::bagjit)
