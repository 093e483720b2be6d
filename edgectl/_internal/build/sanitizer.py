"""Makes undefined behaviour in a tenant's stage a crash, whose backtrace starts with its kind."""

import re
from pathlib import Path

from edgectl._internal.build.compilers import c
from edgectl._internal.build.targets import Target

# Not -fsanitize-trap: clang gives neighbouring traps one row of the line table: a wrong line.
FLAGS = ["-fsanitize=undefined", "-fsanitize-minimal-runtime", "-fno-sanitize-merge"]

# By the name of the function that clang calls when a check fails.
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
    "load_invalid_value": "a bool that is neither 0 nor 1",
    "function_type_mismatch": "a call through a pointer of the wrong type",
    "vla_bound_not_positive": "an array whose length is not positive",
    "nonnull_arg": "a null argument that must not be null",
    "nonnull_return": "a null result that must not be null",
    "alignment_assumption": "an assumed alignment that does not hold",
    "invalid_builtin": "an invalid argument of a builtin",
    "builtin_unreachable": "reaching code that is marked unreachable",
}


def handlers(target: Target) -> Path:
    lines = (f"void __ubsan_handle_{it}_minimal(void) {{ platform_abort(); }}\n" for it in _KINDS)
    return c.compile_text(target, '#include "runtime.h"\n' + "".join(lines), ["-g"])


def explained(place: str) -> str:
    """A line of a backtrace, which for a handler says what that stands for."""
    found = re.match(r"__ubsan_handle_(\w+)_minimal at ", place)
    return f"undefined behaviour: {_KINDS.get(found[1], found[1])}" if found else place
