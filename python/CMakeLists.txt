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

file(GLOB operator_sources CONFIGURE_DEPENDS csrc/*.cpp)
add_library(bagjit_operator_objects OBJECT ${operator_sources})
# Anything newer than the stable ABI of PyTorch 2.10 is a compile error.
target_compile_definitions(bagjit_operator_objects PUBLIC TORCH_TARGET_VERSION=0x020a000000000000)
# In a conda environment this folder holds other libraries' headers too, so it comes last.
target_compile_options(bagjit_operator_objects PUBLIC "SHELL:-idirafter \"${torch_include}\"")
# A small lookup is mostly calls into Python and PyTorch, whose stable ABIs inline nothing.
target_compile_options(bagjit_operator_objects PUBLIC -fno-plt)
target_link_libraries(bagjit_operator_objects PUBLIC bagjit::bagjit ${torch_cpu})
# PyTorch has its own asmjit, of another version: neither copy may see the other's symbols.
target_link_options(bagjit_operator_objects INTERFACE LINKER:--exclude-libs,ALL)

# The operators alone, for a program that runs an AOTInductor package without Python.
add_library(bagjit_operators SHARED)
target_link_libraries(bagjit_operators PRIVATE bagjit_operator_objects)

file(GLOB module_sources CONFIGURE_DEPENDS csrc/eager/*.cpp csrc/owned/*.cpp csrc/record/*.cpp)
add_library(bagjit_torch MODULE ${module_sources})
target_link_libraries(bagjit_torch PRIVATE bagjit_operator_objects Python::Module)
add_dependencies(bagjit_torch bagjit_operators)
set_target_properties(bagjit_torch PROPERTIES OUTPUT_NAME _C PREFIX "")

set_target_properties(
  bagjit_operator_objects bagjit_operators bagjit_torch
  PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
install(TARGETS bagjit_torch bagjit_operators LIBRARY DESTINATION bagjit COMPONENT python)
