"""Finds the ids that a program runs with, and writes /etc/passwd and /etc/group if it has none."""

from typing import NamedTuple

from edgectl._internal.build.programs.errors import ProgramError, quoted
from edgectl._internal.build.programs.root import Root

DEFAULT_USER = "1000:1000"  # without an image
MAX_ID = 2**32 - 2
_PASSWD = "/etc/passwd"
_GROUP = "/etc/group"
_MAX_FILE = 1 << 20  # the bytes that are read of each
_USERS = "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/nonexistent:/bin/false\n"
_GROUPS = "root:x:0:\nnogroup:x:65534:\nnobody:x:65534:\n"
_HOME = "/tmp"  # of a user who has no entry; unlike another folder, it exists


class Account(NamedTuple):
    uid: int
    gid: int
    home: str


def _id(word: str) -> int | None:
    is_number = word.isascii() and word.isdigit() and len(word) <= len(str(MAX_ID))
    return int(word) if is_number and int(word) <= MAX_ID else None


def _entry(root: Root, path: str, default: str, word: str) -> list[str] | None:
    """The fields of the line with this name or number."""
    file = root.file(path)
    text = file.content.read(0, _MAX_FILE).decode(errors="replace") if file else default
    for line in text.replace("\0", "").splitlines():
        fields = [*line.split(":"), *[""] * 6]
        if (number := _id(fields[2])) is not None and (word == fields[0] or _id(word) == number):
            return fields
    return None


def find(root: Root, user: str) -> Account:
    """Reads `USER` or `USER:GROUP`, in which each is a name or a number."""
    user_word, _, group_word = user.partition(":")
    if entry := _entry(root, _PASSWD, _USERS, user_word or "0"):
        account = Account(int(entry[2]), _id(entry[3]) or 0, entry[5] or _HOME)
    elif (uid := _id(user_word or "0")) is not None:
        account = Account(uid, 0, _HOME)
    else:
        raise _unknown("user", user_word, _PASSWD)
    if not group_word:
        return account
    if entry := _entry(root, _GROUP, _GROUPS, group_word):
        return account._replace(gid=int(entry[2]))
    if (gid := _id(group_word)) is None:
        raise _unknown("group", group_word, _GROUP)
    return account._replace(gid=gid)


def _unknown(kind: str, word: str, path: str) -> ProgramError:
    fix = "Give numbers, as in `user: 1000:1000`."
    return ProgramError(f"the {kind} {quoted(word)} is not in the program's {path}", fix)


def default_files(account: Account) -> dict[str, str]:
    """The text of the files that look-ups of users need, by path."""
    users, groups = _USERS, _GROUPS
    if f":x:{account.uid}:" not in users:
        users += f"app:x:{account.uid}:{account.gid}:app:{account.home}:/bin/sh\n"
    if f":x:{account.gid}:" not in groups:
        groups += f"app:x:{account.gid}:\n"
    return {
        _PASSWD: users,
        _GROUP: groups,
        "/etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
    }
