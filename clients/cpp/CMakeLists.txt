cmake_minimum_required(VERSION 3.18)
project(ps_client LANGUAGES CXX)

# Debian's protobuf has no package file of its own, and CMake's module misses what newer ones need.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf REQUIRED)
endif()
find_package(gRPC CONFIG REQUIRED)

add_library(ps_client STATIC src/client.cc src/fleet.cc src/labels.cc src/options.cc src/rows.cc
                             src/stream.cc)
target_compile_features(ps_client PUBLIC cxx_std_17)
target_include_directories(ps_client PUBLIC include)
target_include_directories(ps_client SYSTEM PRIVATE "${PROJECT_BINARY_DIR}")
target_link_libraries(ps_client PUBLIC gRPC::grpc++ PRIVATE protobuf::libprotobuf)
# So that it can go into a shared library, such as a Triton backend.
set_target_properties(ps_client PROPERTIES POSITION_INDEPENDENT_CODE ON)

get_filename_component(protos "${PROJECT_SOURCE_DIR}/../../proto" ABSOLUTE)
set(inputs "${protos}/ps_core/v1/data.proto" "${protos}/ps_core/v1/service.proto")
set(outputs data.pb.cc data.pb.h service.pb.cc service.pb.h)
list(TRANSFORM outputs PREPEND "${PROJECT_BINARY_DIR}/ps_core/v1/")
add_custom_command(
  OUTPUT ${outputs}
  COMMAND protobuf::protoc "-I${protos}" "--cpp_out=${PROJECT_BINARY_DIR}" ${inputs}
  DEPENDS ${inputs}
  VERBATIM)
target_sources(ps_client PRIVATE ${outputs})
