"""How far a follower of the events has come, and the token that stands for that."""

import re
from typing import NamedTuple

from gpustat_svc._base.errors import bad_request
from gpustat_svc._base.text import quoted

# Programs store tokens, so a later version must still read this form.
_TOKEN = re.compile(r"e1\.(\w{0,64})\.([0-9]{1,19})\.([0-9]{1,19})\.([0-9]{1,18})", re.ASCII)


class Position(NamedTuple):
    """The last event that a follower has had from the database, and from a server's memory.

    A server sends events from its memory while it cannot store them. `writer` is that server, and
    is 0 if the follower has had nothing that the database lacks.
    """

    database_id: str = ""
    # Until a database has been read, this is the Unix time in nanoseconds to begin at in it.
    number: int = 0
    writer: int = 0
    buffer_number: int = 0

    @property
    def token(self) -> str:
        return ".".join(["e1", *map(str, self)])


def parse_token(token: str) -> Position:
    if not (match := _TOKEN.fullmatch(token.strip())) or int(match[2]) >= 1 << 63:
        raise bad_request(f"resume_token is {quoted(token)}, which is not one that a server sent.")
    return Position(match[1], *map(int, match.groups()[1:]))
