"""The compilers, which turn source files into object files: one module for each language.

interface.py says what a compiler is, and table.py picks one by a file's suffix. To add a language,
write a module that defines `COMPILER`, and give it a row in table.py.
"""
