"""Compiles a chain into images, and seals those into a bundle."""
