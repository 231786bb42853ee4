# The library's layers: one folder and one object library each.

set(layer_folders codegen/kernel codegen/formulas codegen/portable codegen/x86
                  src/runtime src/ids src/plan src/batch src/ops src/files src/model src/capi)

# A layer's fence holds, under the name of each of its headers, one that stops the compiler. It is
# searched first by the layers that may not use it.
function(bagjit_build_fence folder)
  cmake_path(GET folder FILENAME layer)
  cmake_path(GET folder PARENT_PATH parent)
  file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/${parent}
       ${folder}/*.hpp)
  if(layer STREQUAL x86)
    list(APPEND headers asmjit/asmjit.h asmjit/core.h asmjit/x86.h)
  endif()
  foreach(header ${headers})
    file(CONFIGURE OUTPUT fences/${layer}/${header}
         CONTENT "#error \"this layer may not use ${folder}: see cmake/layers.cmake\"\n")
  endforeach()
endfunction()

# bagjit_add_layer(FOLDER [LAYER THAT IT MAY USE]...) makes the target bagjit_<name of the folder>.
function(bagjit_add_layer folder)
  cmake_path(GET folder FILENAME layer)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_library(bagjit_${layer} OBJECT ${sources})
  set_target_properties(bagjit_${layer} PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  target_compile_options(bagjit_${layer} PRIVATE -Werror=switch)
  bagjit_build_fence(${folder})
  list(TRANSFORM layer_folders REPLACE ".*/" "" OUTPUT_VARIABLE fenced)
  list(REMOVE_ITEM fenced ${layer} ${ARGN})
  list(TRANSFORM fenced PREPEND ${PROJECT_BINARY_DIR}/fences/)
  target_include_directories(bagjit_${layer} PRIVATE ${fenced} include codegen src)
  set(bagjit_layers ${bagjit_layers} bagjit_${layer} PARENT_SCOPE)
  set(bagjit_objects ${bagjit_objects} $<TARGET_OBJECTS:bagjit_${layer}> PARENT_SCOPE)
endfunction()

set(bagjit_layers "")
set(bagjit_objects "")
bagjit_add_layer(codegen/kernel)
bagjit_add_layer(codegen/formulas kernel)
bagjit_add_layer(codegen/portable kernel)
bagjit_add_layer(codegen/x86 kernel)
# GCC and Clang both lay out plain base classes in order, and the generator needs their offsets.
target_compile_options(bagjit_x86 PRIVATE -Wno-invalid-offsetof)
bagjit_add_layer(src/runtime kernel formulas portable x86)
# The kernel tests wrap its load(), which the linker does only for calls from another object.
set_source_files_properties(src/runtime/code_memory.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
bagjit_add_layer(src/ids kernel)
bagjit_add_layer(src/plan kernel formulas runtime ids)
bagjit_add_layer(src/batch kernel formulas portable runtime ids plan)
bagjit_add_layer(src/ops kernel formulas portable runtime ids plan batch)
bagjit_add_layer(src/files kernel)
bagjit_add_layer(src/model kernel runtime ids plan batch files)
bagjit_add_layer(src/capi)
