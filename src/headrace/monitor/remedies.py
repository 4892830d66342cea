"""Make the commands in a remedy reach the same lake as the command that printed them, without its password."""

import re
import shlex
from dataclasses import dataclass

_COMMAND = re.compile(r"`(headrace (?!init\b)[^`]+)`")
_NEEDS_PASSWORD = "Put the catalog's password in PGPASSWORD first."


@dataclass(frozen=True)
class LakeFlags:
    """`--home`, `--catalog` and the like, each with its value."""

    words: tuple[str, ...] = ()
    lacks_password: bool = False

    def command(self, command: str) -> str:
        return f"{command} {shlex.join(self.words)}" if self.words else command

    def remedy(self, text: str, *, has_command: bool = False) -> str:
        """Complete the commands that stand in backticks. `has_command` says that another follows the text."""

        def completed(match: re.Match[str]) -> str:
            names_lake = " --home " in match[1] or " --catalog " in match[1]
            return match[0] if names_lake else f"`{self.command(match[1])}`"

        text, commands = _COMMAND.subn(completed, text)
        return f"{text} {_NEEDS_PASSWORD}" if self.lacks_password and (commands or has_command) else text
