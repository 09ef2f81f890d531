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
    wanted: dict[str, str]  # for each requested column, its name in the file


def find_header(request: ReadRequest, lines: list[str]) -> Header | None:
    """Find the header among a file's first lines. Returns None for an empty file that needs none.

    One line decides the delimiter, so that a ragged row further down is an error with its number
    and not a reason to guess otherwise.
    """
    filled = {i: line for i, line in enumerate(lines) if not _BLANK.fullmatch(line)}
    if request.table.columns:
        return _header_from_spec(request, filled, list(request.table.columns))
    if request.columns is None:
        return _guess_header(request, filled)
    if request.is_part and not filled and len(lines) < LINES_SEARCHED:
        return None
    wanted = {folded(name) for name in request.columns if name not in request.partition_cells}
    # A comment can be the header, as in SNAP's edge lists, but only if no other line is.
    for in_comments in (False, True):
        for i, line in filled.items():
            is_comment = _is_comment(line) and len(filled) > 1
            if is_comment != in_comments:
                continue
            if is_comment:
                line = line.lstrip("#% ")
            for delimiter in _candidates(request, line):
                names = cells(line, delimiter)
                if wanted <= set(map(folded, names)):
                    _warn_of_skipped(request, [text for j, text in filled.items() if j < i])
                    return Header(i + 1, delimiter, names, request.match(names))
    guess = _guess_header(request, filled, matched=False)
    request.match(guess.names if guess else [], _ADVICE)  # raises if it can name a missing column
    raise request.error(f"{request.file} has its header in a comment. Remove the mark before it.")


def cells(line: str, delimiter: str) -> list[str]:
    if delimiter == SPACES:
        line = line.replace("\t", " ").strip()
    row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in row]


def _candidates(request: ReadRequest, line: str) -> list[str]:
    """Return the delimiters that the line may have, the most likely first."""
    if request.table.delimiter:
        return [request.table.delimiter]
    best = max(_DELIMITERS, key=lambda each: len(cells(line, each)))
    others = [each for each in _DELIMITERS if each != best and each in line]
    return [best, *others, SPACES]


def _header_from_spec(
    request: ReadRequest, filled: dict[int, str], names: list[str]
) -> Header | None:
    """Find the first row of a file that has no header, and whose columns the spec names."""
    for i, line in filled.items():
        candidates = _candidates(request, line)
        fitting = [each for each in candidates if len(cells(line, each)) == len(names)]
        # "#1,#2" is a row; "# from,to", "#a note", and "#from,to" above numbers are not.
        next_line = next((text for j, text in filled.items() if j > i), "")
        above_numbers = next_line[:1].isdecimal()
        if _is_comment(line) or (line[0] in "#%" and (above_numbers or not fitting)):
            continue
        delimiter = fitting[0] if fitting else candidates[0]
        if list(map(folded, cells(line, delimiter))) == list(map(folded, names)):
            raise request.error(f"{request.file} has a header, {names}. Remove `columns`.")
        return Header(i, delimiter, names, request.match(names))
    if len(filled) >= LINES_SEARCHED // 2:
        raise request.error(f"{request.file} begins with {len(filled)} comment lines. Remove them.")
    return None


def _guess_header(
    request: ReadRequest, filled: dict[int, str], matched: bool = True
) -> Header | None:
    """Take as the header the first line with few empty cells that is no narrower than the last."""
    rows = {i: line for i, line in filled.items() if not _is_comment(line)}
    if not rows:
        return None
    last = rows[max(rows)]
    delimiter = _candidates(request, last)[0]
    if len(cells(last, delimiter)) == 1 and len({len(row.split()) for row in rows.values()}) == 1:
        delimiter = SPACES
    width = len(cells(last, delimiter))
    cells_by_line = {i: cells(line, delimiter) for i, line in rows.items()}
    position = min(rows)
    for i, row in cells_by_line.items():
        if len(row) >= width and row.count("") < 2:
            position = i
            break
    names = cells_by_line[position]
    distinct = [name for name in dict.fromkeys(names) if name]
    return Header(position + 1, delimiter, names, request.match(distinct) if matched else {})


def _is_comment(line: str) -> bool:
    return bool(re.match(r"[#%]($|[ #%])", line))


def _warn_of_skipped(request: ReadRequest, skipped: list[str]) -> None:
    titles = [line for line in skipped if line[0] not in "#%"]
    if titles:
        log.warning(
            "%s: skipped %d line(s) above the header of %s, such as %.60r.",
            request.table.place,
            len(titles),
            request.file,
            titles[0],
        )
