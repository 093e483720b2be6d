"""Turns .proto files into code: compiler.py parses one, and c_code.py and rust_code.py write it.

compilers/proto.py compiles that C. The schema's types are in the `proto` package, beside `build`.
"""
