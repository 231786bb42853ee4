find_package(Threads REQUIRED)
find_path(LIBCSV_INCLUDE_DIR csv.h REQUIRED)
find_library(LIBCSV_LIBRARY csv REQUIRED)

add_executable(quickstart quickstart.cpp)
target_link_libraries(quickstart PRIVATE bagjit::bagjit)

add_executable(movielens movielens.cpp ratings.cpp)
target_include_directories(movielens PRIVATE ${LIBCSV_INCLUDE_DIR})
target_link_libraries(movielens PRIVATE bagjit::bagjit ${LIBCSV_LIBRARY})

add_executable(two_tower_ranker two_tower_ranker.cpp)
target_link_libraries(two_tower_ranker PRIVATE bagjit::bagjit)

add_executable(serving serving.cpp)
target_link_libraries(serving PRIVATE bagjit::bagjit Threads::Threads)

add_executable(model_server model_server.cpp)
target_link_libraries(model_server PRIVATE bagjit::bagjit Threads::Threads)
