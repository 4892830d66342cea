"""How one JSON file is written, from its first records."""

import json
import re

_LINE_END = re.compile(r"[\r\n]\s*")
_DECODER = json.JSONDecoder(parse_int=str)


def spans_lines(text: str, *, whole: bool) -> bool | None:
    """Say whether the first value is laid out over lines, and not damaged. None asks for more of the file.

    A line that is cut short can be continued by the next, but then the third shows that it was not.
    """
    text = text.strip() if whole else text[: max(0, text.rfind("\n"), text.rfind("\r"))].strip()
    first, *rest = _LINE_END.split(text, maxsplit=3)
    if first[:1] not in ("", "[", "{") or (whole and not rest):
        return False
    try:
        return _DECODER.raw_decode(text)[1] > len(first)
    except RecursionError:
        return False
    except json.JSONDecodeError as error:
        if error.pos == len(text) and not whole:
            return True if len(rest) > 1 else None
    # It is damaged. If its second line is a record, the others may be sound.
    first, second = first.rstrip(), "".join(rest[:1])
    if first[0] == "{" and first[-1] != "[" and first_keys(second):
        return False
    return first[-1] in "[{," or (first[0] == "[" and second[:1] == ",")


def first_keys(text: str) -> tuple[str, ...]:
    """Return the keys of the object that a text starts with, if it does."""
    try:
        found, _ = _DECODER.raw_decode(text)
    except (ValueError, RecursionError):
        return ()
    return tuple(key.encode(errors="replace").decode() for key in found) if isinstance(found, dict) else ()
