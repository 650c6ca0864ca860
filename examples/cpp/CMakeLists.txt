cmake_minimum_required(VERSION 3.25)
project(needle LANGUAGES CXX)

find_package(csakit 0.1 REQUIRED)
add_executable(needle needle.cc)
target_link_libraries(needle PRIVATE csakit::csakit)
