"""Finds the user and password that `docker login` has stored for a registry."""

import base64
import json
import os
import re
import subprocess
from pathlib import Path
from typing import Any

from edgectl._internal.build.programs.container_images.references import DOCKER_HUB, canonical_host
from edgectl._internal.build.programs.errors import ProgramError
from edgectl._internal.registry_client import Login

_DOCKER_HUB_KEY = "https://index.docker.io/v1/"
_HELPER_SECONDS = 60


def config_path() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker") / "config.json"


def _for_host(entries: dict[str, Any], host: str) -> Any:
    """A key may be a whole URL, of which only the host and the port count."""
    for key, value in entries.items():
        if canonical_host(key.rpartition("://")[2].partition("/")[0]) == host:
            return value
    return None


def find(host: str) -> Login | None:
    path = config_path()
    try:
        config = json.loads(path.read_bytes())
        helper = _for_host(config.get("credHelpers") or {}, host) or config.get("credsStore")
        if helper and (login := _ask_helper(helper, host)):
            return login
        entry = _for_host(config.get("auths") or {}, host) or {}
        if entry.get("auth"):
            user, _, password = base64.b64decode(entry["auth"]).decode().partition(":")
            return Login(user, password)
        return Login(entry["username"], entry["password"]) if "username" in entry else None
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError, LookupError, AttributeError) as error:
        # The message leaves out the error's own, which may quote a password.
        cause = f"cannot read the login for {host} in {path} ({type(error).__name__})"
        raise ProgramError(cause, f"Run `docker login {host}` again.") from None


def _ask_helper(helper: str, host: str) -> Login | None:
    """None if the helper has no login or is missing, since a public image needs none."""
    if not re.fullmatch(r"[\w.-]+", helper):
        raise ValueError
    try:
        done = subprocess.run(
            [f"docker-credential-{helper}", "get"],
            input=(_DOCKER_HUB_KEY if host == DOCKER_HUB else host).encode(),
            capture_output=True,
            timeout=_HELPER_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    answer = json.loads(done.stdout)
    return Login(answer["Username"], answer["Secret"]) if answer["Username"] else None
