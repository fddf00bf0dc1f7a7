"""A file's bytes as Python text with `\\n` line ends."""

import io
import tokenize
from dataclasses import dataclass


class Unreadable(Exception):
    """A file that cannot be linted, with the place that is to blame."""

    def __init__(self, reason: str, row: int = 1, column: int = 1) -> None:
        super().__init__(reason)
        self.reason, self.row, self.column = reason, row, column


@dataclass(frozen=True)
class Source:
    text: str


def decode(data: bytes) -> Source:
    try:
        encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
        return Source(data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n"))
    except (SyntaxError, UnicodeError) as error:
        raise Unreadable(str(error)) from None
