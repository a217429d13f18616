# In your own project: add_subdirectory(@name@), then target_link_libraries(YOURS PRIVATE halfstep::@name@).
cmake_minimum_required(VERSION 3.16)
project(@name@ C)

add_library(halfstep::@name@ SHARED IMPORTED GLOBAL)
set_target_properties(halfstep::@name@ PROPERTIES
    IMPORTED_LOCATION "${CMAKE_CURRENT_LIST_DIR}/lib@name@.so"
    IMPORTED_SONAME "lib@name@.so"
    INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_LIST_DIR}")

if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
    add_executable(@name@_example example.c)
    target_link_libraries(@name@_example PRIVATE halfstep::@name@)
endif()
