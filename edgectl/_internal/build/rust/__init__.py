"""The steps of building a Rust stage, which compilers/rust.py puts together."""
