"""Compiles a tenant's C++ with clang. cxx_library.py has the standard library."""

from edgectl._internal.build.compilers import c, cxx_library
from edgectl._internal.build.compilers.interface import Compiled, Compiler, TenantSource
from edgectl._internal.build.targets import Target
from edgectl._internal.build.toolchain import ToolError

SUFFIXES = (".cc", ".cpp", ".cxx")
_WARNINGS = [
    "-Wall",
    # FWP_STAGE takes its hooks in any order, as it does in C.
    "-Wno-reorder-init-list",
    "-Wno-c99-designator",
]


def is_source(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def compile_tenant(target: Target, source: TenantSource) -> Compiled:
    try:
        compiled = c.compile_as(target, source, "c++", [*cxx_library.flags(target), *_WARNINGS])
    except ToolError as error:
        if target.is_board and ("exceptions disabled" in str(error) or "-frtti" in str(error)):
            raise ToolError(f"{error}\nOn a board, C++ has no exceptions and no RTTI.") from None
        raise
    return compiled._replace(libraries=cxx_library.libraries(target))


COMPILER = Compiler("C++", compile_tenant=compile_tenant, stage_key="source")
