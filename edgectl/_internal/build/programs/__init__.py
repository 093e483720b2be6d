"""Makes the root file system and the settings of a stage that is an unmodified Linux program.

assembly.py is the entry point, and calls the rest in this order:
    container_images/  reads `image` into a root file system: root.py and contents.py
    entries.py         adds `files`, with files.py, scanning.py and bytecode.py
    executables.py     adds the program and its interpreter from this machine, with mirroring.py
    libraries.py       adds libraries, with elf_files.py, search_paths.py and loader_cache.py
    runtimes.py        does what only Python or Node needs
    accounts.py        finds the user, and hosts.py gives the backends their addresses
    data_folder.py     keeps the files clear of /data, where a chain has `storage`

unikraft.py checks a program for `isolation: unikraft`, and unikernels.py takes the place of
assembly.py for a tenant's own Unikraft image.

packing.py then turns the root file system into a bundle's tree and layers. Nothing here runs a
tenant's code, or writes a tenant's file under a name of the tenant's choosing.
"""
