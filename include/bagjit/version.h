/* The one statement of bagjit's version; the build and the Python package read it from here. */
#pragma once

#define BAGJIT_VERSION "0.3.0"

#define BAGJIT_API __attribute__((visibility("default")))
