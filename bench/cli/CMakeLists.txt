find_package(nlohmann_json 3.11 CONFIG REQUIRED)

add_library(bagjit_safetensors STATIC mapped_file.cpp safetensors.cpp)
target_compile_features(bagjit_safetensors PUBLIC cxx_std_20)
target_include_directories(bagjit_safetensors PUBLIC .)
target_link_libraries(bagjit_safetensors PRIVATE nlohmann_json::nlohmann_json)
