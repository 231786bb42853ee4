"""The C++ extension: its operators, and its eager calls."""
