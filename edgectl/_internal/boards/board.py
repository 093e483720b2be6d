"""A board: a folder with board.toml and the C that mcu-port/board.h asks for."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from edgectl._internal.build import targets
from edgectl._internal.config import units
from edgectl._internal.errors import Mistake, shown, suggest
from edgectl._internal.places import MCU_PORT


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Memory(_Strict):
    start: int = Field(ge=0, lt=1 << 32, multiple_of=256)
    size: Annotated[int, BeforeValidator(lambda value: units.size_bytes(str(value)))]


class Qemu(_Strict):
    """How QEMU emulates the board: its `-machine`, and the `model` of its `-nic`."""

    machine: str = Field(pattern=r"^[\w.-]+$")
    nic: str = Field("", pattern=r"^[\w.-]*$")


class Facts(_Strict):
    """The contents of board.toml."""

    cpu: Literal["cortex-m3", "cortex-m4"]
    clock_hz: int = Field(ge=10**6, le=10**9)
    flash: Memory
    ram: Memory
    links: list[Literal["ethernet", "serial"]] = Field(min_length=1)
    qemu: Qemu | None = None


@dataclass(frozen=True)
class Board:
    folder: Path
    facts: Facts
    link: str  # the one of `facts.links` that the firmware uses

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def target(self) -> targets.Target:
        return targets.cortex_m(self.facts.cpu)


def load(name: str, link: str | None) -> Board:
    """Reads a board that comes with edgectl, or a folder. `link` defaults to its first."""
    shipped = {folder.name: folder for folder in sorted((MCU_PORT / "boards").iterdir())}
    path = shipped.get(name.strip().lower(), Path(name)) / "board.toml"
    if not path.is_file():
        fix = f"{suggest(name, shipped)} A folder with a board.toml also works."
        raise Mistake(f"there is no board {shown(name)}", fix=fix)
    try:
        facts = Facts.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except ValidationError as errors:
        error = errors.errors()[0]
        key = ".".join(map(str, error["loc"]))
        raise Mistake.of(f"`{key}`: {error['msg']}", str(path)) from None
    except ValueError as error:
        raise Mistake(f"it is not TOML in UTF-8: {error}", where=str(path)) from None
    if link and link not in facts.links:
        raise Mistake(f"the board has no {link} link", fix=f"Use --link {facts.links[0]}.")
    return Board(path.parent.resolve(), facts, link or facts.links[0])
