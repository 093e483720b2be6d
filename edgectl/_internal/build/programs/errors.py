"""The error of this package, which assembly.py reports at a line of chain.yaml."""

_MAX_QUOTED = 200  # characters


class ProgramError(Exception):
    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(cause)
        self.cause = cause
        self.fix = fix


def quoted(path: object) -> str:
    """A path in backticks. Of a long path this keeps both ends, since the end has the name."""
    text = str(path).replace("\n", "\\n")
    if len(text) > _MAX_QUOTED:
        text = f"{text[: _MAX_QUOTED // 2]}...{text[-_MAX_QUOTED // 2 :]}"
    return f"`{text}`"
