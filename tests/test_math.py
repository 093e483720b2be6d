"""All of math.h, in a sandbox, against this machine's own library."""

import ctypes
import math
import random
import re
import struct

import pytest

from edgectl._internal.build.toolchain import ZIG_LIB
from edgectl.testing import Host

LIBM = ctypes.CDLL("libm.so.6")
TYPES = {
    "double": ctypes.c_double,
    "float": ctypes.c_float,
    "long double": ctypes.c_longdouble,
    "int": ctypes.c_int,
    "long": ctypes.c_long,
    "long long": ctypes.c_longlong,
}
HEADER = (ZIG_LIB / "libc/include/generic-musl/math.h").read_text()
# By name, the type of each function's result and those of its parameters.
FUNCTIONS = {
    name: (result, [it.strip() for it in parameters.split(",")])
    for result, name, parameters in re.findall(r"(?m)^([a-z ]+?) +([a-z]\w+)\((.*)\);", HEADER)
}
# `nan` takes text, and the machine's library has dropped `pow10`. These are only linked.
COMPARED = [name for name in FUNCTIONS if not re.match("nan|pow10", name)]

# Units in the last place by which two libraries may differ. The rest must agree exactly.
TOLERANCES = {
    r"a?(sin|cos|tan)h?|sincos|atan2|exp(2|m1)?|log(2|10|1p)?|hypot|pow|erf": 2,
    r"cbrt|exp10": 8,
    r"erfc|tgamma": 16,
}
# These pass through zero, near which only the absolute error is small.
OSCILLATING = r"[jy][01n]|lgamma"
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -3.5, math.inf, -math.inf, math.nan, 1e-40, 1e-310]

STAGE = """#define _GNU_SOURCE
#include <fwp.h>
#include <math.h>
#include <string.h>
void *volatile all[] = {%s};
/* A message is rows of a function's number and three arguments. Each row becomes its results. */
__attribute__((no_builtin)) static void on_message(struct fwp_msg *msg)
{
    for (size_t at = 0; at < msg->len; at += sizeof(double[4])) {
        double in[4], out[4] = {0};
        memcpy(in, msg->data + at, sizeof in);
        switch (all[0] ? (int)in[0] : -1) {
%s
        }
        memcpy(msg->data + at, out, sizeof out);
    }
    fwp_reply(msg, msg->data, msg->len);
}
FWP_STAGE(.on_message = on_message);
"""


def case(number, name):
    """C that calls a function, and stores its result and then what it gave through pointers."""
    result, parameters = FUNCTIONS[name]
    pointers = {n: kind.strip(" *") for n, kind in enumerate(parameters, 1) if "*" in kind}
    arguments = [f"&p{n}" if n in pointers else f"in[{n}]" for n in range(1, len(parameters) + 1)]
    return " ".join(
        [
            f"case {number}: {{",
            *(f"{kind} p{n} = 0;" for n, kind in pointers.items()),
            "out[0] =" * (result != "void"),
            f"{name}({', '.join(arguments)});",
            *(f"out[{n}] = p{n};" for n in pointers),
            "break; }",
        ]
    )


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("math")
    cases = "\n".join(case(number, name) for number, name in enumerate(COMPARED))
    (folder / "a.c").write_text(STAGE % (", ".join(FUNCTIONS), cases))
    (folder / "chain.yaml").write_text(
        "{name: a, listen: udp/7000, isolation: process, stages: [{use: udp}, {source: a.c}]}"
    )
    with Host(folder, workers=1, timeout=300) as host:
        yield host.client()


def argument(chance, name, kind):
    if "*" in kind:
        return 0
    if kind in ("int", "long"):
        return chance.randint(-5, 5) if re.match("[jy]n", name) else chance.randint(-1100, 1100)
    value = chance.choice(
        [
            chance.choice(SPECIAL),
            chance.uniform(-1, 1),
            chance.uniform(-30, 30),
            chance.uniform(-1, 1) * 2.0 ** chance.randint(-60, 60),
        ]
    )
    return TYPES[kind](value).value


def expected(name, arguments):
    result, parameters = FUNCTIONS[name]
    function = LIBM[name]
    function.restype = TYPES.get(result)
    values = [TYPES[kind.strip(" *")](it) for kind, it in zip(parameters, arguments, strict=True)]
    by_pointer = ["*" in kind for kind in parameters]
    pairs = list(zip(values, by_pointer, strict=True))
    returned = function(*(ctypes.byref(it) if is_pointer else it for it, is_pointer in pairs))
    results = [0 if returned is None else returned]
    results += [it.value if is_pointer else 0 for it, is_pointer in pairs]
    return [float(it) for it in results]


def is_unspecified(name, arguments):
    """Whether C leaves the result, or a part of it, to the implementation."""
    is_finite = all(map(math.isfinite, arguments))
    if re.match("l?l(rint|round)|ilogb|frexp|remquo|lgamma.?_r|significand", name):
        return not is_finite or 0 in arguments[: 2 if "remquo" in name else 1]
    return re.match("fm(in|ax)", name) and not any(arguments)  # which zero is the greater


def agree(name, ours, theirs):
    if not (math.isfinite(ours) and math.isfinite(theirs)):
        return repr(ours) == repr(theirs)
    is_float = FUNCTIONS[name][1][-1].startswith("float") or FUNCTIONS[name][0] == "float"
    ulp = max(math.ulp(theirs) * 2**29, 2.0**-149) if is_float else math.ulp(theirs)
    if re.match(OSCILLATING, name):
        return abs(ours - theirs) <= 16 * max(ulp, 2.0**-23 if is_float else 2.0**-52)
    for pattern, tolerance in TOLERANCES.items():
        if re.fullmatch(f"({pattern})[fl]?", name):
            return abs(ours - theirs) <= tolerance * ulp
    return repr(ours) == repr(theirs)


def test_every_function_agrees_with_this_machines(client):
    assert len(COMPARED) > 190
    chance, wrong = random.Random(1), {}
    for number, name in enumerate(COMPARED):
        kinds = FUNCTIONS[name][1]
        rows = [[argument(chance, name, kind) for kind in kinds] for _ in range(400)]
        request = b"".join(struct.pack("4d", number, *[*row, 0, 0][:3]) for row in rows)
        answers = struct.iter_unpack("4d", client.request(request))
        for row, answer in zip(rows, answers, strict=True):
            ours, theirs = list(answer[: len(row) + 1]), expected(name, row)
            if name.startswith("remquo"):  # only the quotient's three lowest bits are specified
                ours[3], theirs[3] = ours[3] % 8, theirs[3] % 8
            pairs = zip(ours, theirs, strict=True)
            if not is_unspecified(name, row) and not all(agree(name, *pair) for pair in pairs):
                wrong.setdefault(name, f"{row}: {ours}, not {theirs}")
    assert not wrong, "\n".join(f"{name}{text}" for name, text in wrong.items())
