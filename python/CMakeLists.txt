# bagjit/_C.so: the operators that `import bagjit` loads into PyTorch, and the eager calls.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "from torch.utils import cpp_extension as e; print(*e.include_paths(), *e.library_paths(), sep=';', end='')"
  OUTPUT_VARIABLE torch_paths COMMAND_ERROR_IS_FATAL ANY)
find_path(torch_include torch/csrc/stable/library.h PATHS ${torch_paths} NO_DEFAULT_PATH NO_CACHE)
find_library(torch_cpu torch_cpu PATHS ${torch_paths} NO_DEFAULT_PATH NO_CACHE REQUIRED)
if(NOT torch_include)
  message(FATAL_ERROR "bagjit needs PyTorch 2.10 or later: pip install --upgrade torch")
endif()

add_library(bagjit_torch MODULE csrc/backward.cpp csrc/batches.cpp csrc/forward.cpp csrc/norm.cpp
                                csrc/quantize.cpp csrc/runtime.cpp csrc/tensors.cpp csrc/train.cpp)
file(GLOB nested_sources CONFIGURE_DEPENDS csrc/eager/*.cpp csrc/fused/*.cpp)
target_sources(bagjit_torch PRIVATE ${nested_sources} csrc/sequences.cpp)
# Anything newer than the stable ABI of PyTorch 2.10 is a compile error.
target_compile_definitions(bagjit_torch PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
# In a conda environment this folder holds other libraries' headers too, so it comes last.
target_compile_options(bagjit_torch PRIVATE "SHELL:-idirafter \"${torch_include}\"")
target_link_libraries(bagjit_torch PRIVATE bagjit::bagjit ${torch_cpu} Python::Module)
# PyTorch has its own asmjit, of another version: neither copy may see the other's symbols.
target_link_options(bagjit_torch PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(bagjit_torch PROPERTIES OUTPUT_NAME _C PREFIX "" CXX_VISIBILITY_PRESET hidden
                                              VISIBILITY_INLINES_HIDDEN ON)
install(TARGETS bagjit_torch LIBRARY DESTINATION bagjit COMPONENT python)
