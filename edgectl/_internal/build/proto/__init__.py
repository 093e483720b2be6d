"""Turns a service's .proto file into C: compiler.py parses it, and c_code.py writes the C.

compilers/proto.py compiles that C. The schema's types are in the `proto` package, beside `build`.
"""
