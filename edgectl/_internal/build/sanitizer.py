"""--sanitize: makes undefined behaviour in a tenant's stage a crash whose backtrace names it.

UBSan calls a different handler for each kind of failed check. Here every handler aborts, and its
name in the image's line table is replaced with a description.
"""

import re
from pathlib import Path

from edgectl._internal.build.compilers import c
from edgectl._internal.build.targets import Target

# -fsanitize-trap would report wrong lines, as clang gives neighbouring traps one line-table row.
FLAGS = ["-fsanitize=undefined", "-fsanitize-minimal-runtime", "-fno-sanitize-merge"]

# Descriptions, by the middle of the handler's name.
_KINDS = {
    "add_overflow": "signed overflow in an addition",
    "sub_overflow": "signed overflow in a subtraction",
    "mul_overflow": "signed overflow in a multiplication",
    "negate_overflow": "signed overflow in a negation",
    "divrem_overflow": "a division by zero, or one that overflows",
    "shift_out_of_bounds": "a shift that is out of range",
    "out_of_bounds": "an array index that is out of bounds",
    "type_mismatch": "a pointer that is null, misaligned or past its object",
    "pointer_overflow": "pointer arithmetic that overflows, or is on null",
    "float_cast_overflow": "a float that does not fit its integer type",
    "load_invalid_value": "a bool that is neither 0 nor 1, or an enum that is out of range",
    "function_type_mismatch": "a call through a pointer of the wrong type",
    "vla_bound_not_positive": "an array whose length is not positive",
    "nonnull_arg": "a null argument that must not be null",
    "nonnull_return": "a null result that must not be null",
    "alignment_assumption": "an assumed alignment that does not hold",
    "invalid_builtin": "an invalid argument of a builtin",
    "missing_return": "reaching the end of a function that has to return a value",
    "builtin_unreachable": "reaching code that is marked unreachable",
}


def handlers(target: Target) -> Path:
    """Compiles the handlers, with debugging information so that they appear in backtraces."""
    lines = (
        f"void __ubsan_handle_{kind}_minimal(void) {{ platform_abort(); }}\n" for kind in _KINDS
    )
    return c.compile_text(target, '#include "runtime.h"\n' + "".join(lines), ["-g"])


def explained(place: str) -> str:
    """Returns a line of a backtrace as it is, or for a handler's line the description."""
    found = re.match(r"__ubsan_handle_(\w+)_minimal at ", place)
    return f"undefined behaviour: {_KINDS.get(found[1], found[1])}" if found else place
