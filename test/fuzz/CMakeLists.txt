# The libFuzzer programs, which `scripts/sanitize address` builds.
if(NOT BAGJIT_BUILD_FUZZERS)
  return()
endif()

# Tracing comparisons helps a parser's fuzzer, but would slow every test of the library's loops.
set(edges_only -fsanitize=fuzzer-no-link -fno-sanitize-coverage=trace-cmp,stack-depth,indirect-calls)
foreach(layer ${bagjit_layers})
  if(layer STREQUAL bagjit_files)
    target_compile_options(${layer} PRIVATE -fsanitize=fuzzer-no-link)
  else()
    target_compile_options(${layer} PRIVATE ${edges_only})
  endif()
endforeach()

function(add_fuzzer name library)
  add_executable(fuzz_${name} ${ARGN})
  target_link_libraries(fuzz_${name} PRIVATE ${library})
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  target_compile_options(fuzz_${name} PRIVATE -Wno-missing-field-initializers)
endfunction()

add_fuzzer(capi bagjit::bagjit capi_fuzzer.cpp)
add_fuzzer(safetensors bagjit_safetensors safetensors_fuzzer.cpp)
add_fuzzer(model bagjit_safetensors model_fuzzer.cpp)
add_dependencies(fuzz_safetensors fuzz_model) # one target builds both fuzzers of files

# A short run. Without -runs, and with a folder to keep its corpus in, a fuzzer goes on for ever.
set(short_run -seed=1 -rss_limit_mb=2048 -timeout=20 -verbosity=0)
add_test(NAME fuzz.capi COMMAND fuzz_capi ${short_run} -runs=8000 -len_control=0 -max_len=512)
add_test(NAME fuzz.safetensors COMMAND fuzz_safetensors ${short_run} -runs=20000
         -seed_inputs=${CMAKE_CURRENT_SOURCE_DIR}/safetensors.seed)
add_test(NAME fuzz.model COMMAND fuzz_model ${short_run} -runs=2000 -len_control=0 -max_len=32)
set_tests_properties(fuzz.capi fuzz.model fuzz.safetensors PROPERTIES LABELS fuzz)
