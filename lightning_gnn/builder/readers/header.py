"""Finding where a text file's table begins, and what separates its cells."""

import csv
import logging
import re
from dataclasses import dataclass

from lightning_gnn.builder.readers.request import ReadRequest, folded

log = logging.getLogger(__name__)
SPACES = " "  # any run of spaces and tabs
LINES_SEARCHED = 200
_DELIMITERS = "\t,;|"
_BLANK = re.compile(r'(?:[\s,;|]|"")*')
_ADVICE = "A text file needs a header, unless the spec gives `columns`."


@dataclass(frozen=True)
class Header:
    skip: int  # lines before the first row
    delimiter: str
    names: list[str]
    wanted: dict[str, str]


def find_header(request: ReadRequest, lines: list[str]) -> Header | None:
    """From a file's first lines. None for an empty file that needs no header.

    One line decides the delimiter, so that a ragged row further down is an error with its number
    and not a reason to guess otherwise.
    """
    filled = {i: line for i, line in enumerate(lines) if not _BLANK.fullmatch(line)}
    if names := list(request.table.columns):
        return _unnamed(request, filled, names)
    if request.columns is None:
        return _any(request, filled)
    wanted = set(map(folded, request.columns))
    # A comment can be the header, as in SNAP's edge lists, but only if no other line is.
    for commented in (False, True):
        for i, line in filled.items():
            if commented != (_is_comment(line) and len(filled) > 1):
                continue
            line = line.lstrip("#% ") if commented else line
            for delimiter in _candidates(request, line):
                if wanted <= set(map(folded, names := cells(line, delimiter))):
                    _report(request, [text for j, text in filled.items() if j < i])
                    return Header(i + 1, delimiter, names, request.match(names))
    guess = _any(request, filled, matched=False)
    request.match(guess.names if guess else [], _ADVICE)
    raise request.error(f"{request.file} has its header in a comment. Remove the mark before it.")


def cells(line: str, delimiter: str) -> list[str]:
    if delimiter == SPACES:
        line = line.replace("\t", " ").strip()
    return [c.strip() for c in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _candidates(request: ReadRequest, line: str) -> list[str]:
    if request.table.delimiter:
        return [request.table.delimiter]
    best = max(_DELIMITERS, key=lambda each: len(cells(line, each)))
    return [best, *(each for each in _DELIMITERS if each != best and each in line), SPACES]


def _unnamed(request: ReadRequest, filled: dict[int, str], names: list[str]) -> Header | None:
    for i, line in filled.items():
        options = _candidates(request, line)
        fitting = [each for each in options if len(cells(line, each)) == len(names)]
        # "#1,#2" is a row; "# from,to", "#a note", and "#from,to" above numbers are not.
        numbered = next((text for j, text in filled.items() if j > i), "")[:1].isdecimal()
        if _is_comment(line) or (line[0] in "#%" and (numbered or not fitting)):
            continue
        delimiter = (fitting or options)[0]
        if list(map(folded, cells(line, delimiter))) == list(map(folded, names)):
            raise request.error(f"{request.file} has a header, {names}. Remove `columns`.")
        return Header(i, delimiter, names, request.match(names))
    if len(filled) >= LINES_SEARCHED // 2:
        raise request.error(f"{request.file} begins with {len(filled)} comment lines. Remove them.")
    return None


def _any(request: ReadRequest, filled: dict[int, str], matched: bool = True) -> Header | None:
    """The first line that is as wide as the last, and has few empty cells."""
    rows = {i: line for i, line in filled.items() if not _is_comment(line)}
    if not rows:
        return None
    last = rows[max(rows)]
    delimiter = _candidates(request, last)[0]
    if len(cells(last, delimiter)) == 1 and len({len(row.split()) for row in rows.values()}) == 1:
        delimiter = SPACES
    width, split = len(cells(last, delimiter)), {i: cells(v, delimiter) for i, v in rows.items()}
    i = next((i for i, c in split.items() if len(c) == width and c.count("") < 2), min(rows))
    names = [name for name in dict.fromkeys(split[i]) if name]
    return Header(i + 1, delimiter, split[i], request.match(names) if matched else {})


def _is_comment(line: str) -> bool:
    return bool(re.match(r"[#%]($|[ #%])", line))


def _report(request: ReadRequest, skipped: list[str]) -> None:
    if titles := [line for line in skipped if line[0] not in "#%"]:
        log.warning(
            "%s: skipped %d line(s) above the header of %s, such as %.60r.",
            request.table.place,
            len(titles),
            request.file,
            titles[0],
        )
