"""Compiles a chain into images, and seals those into a bundle.

In the order of a build:
    chain.py        loads and checks a chain, with kinds.py, stage_settings.py, stages/ and proto/
    programs/       gathers the files of a program, whose entry program_stage.py has checked
    objects.py      compiles its stages and libraries.py's list, through compilers/
    images.py       links each group for each of platforms.py's platforms, with linking.py
    bundle.py       packs the images and a manifest, with oci.py and slices.py

musl.py lists the C library's files, and c_library.py adds those beyond the core to a link.
toolchain.py runs the tools, and cache.py keeps what they make. subscribers.py is here because it
encodes a subscriber's settings with the built-in stages' own code.
"""
