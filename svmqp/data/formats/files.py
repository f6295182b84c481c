"""Reading lines from plain or compressed files, within the size limits."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from svmqp.data import table
from svmqp.utils.errors import InputError

ZIP_ERRORS = (zipfile.BadZipFile, RuntimeError)  # RuntimeError is for passwords and unknown compression methods

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_FILE_ERRORS: tuple[type[Exception], ...] = (OSError, EOFError, zlib.error, lzma.LZMAError)
_UNDECODABLE = re.compile("[\0\udc80-\udcff]")
_CHARACTERS_PER_READ = 2**16
_MIN_CHUNK_LINES = 32  # so that a very wide table is not parsed one row at a time
_MAX_LINES_PER_CELL = 1000


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _OPENERS


@contextmanager
def translate_read_errors(path: Path, *parser_errors: type[Exception]) -> Iterator[None]:
    """Convert I/O errors and `parser_errors` to InputError."""
    try:
        yield
    except InputError:
        raise
    except _FILE_ERRORS + parser_errors as error:
        reason = "out of memory" if isinstance(error, MemoryError) else " ".join(str(error).split()).rstrip(".")
        raise InputError(f"{path.name} could not be read ({reason}).") from error


def check_zip_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        table.UNCOMPRESSED_BYTES.check(sum(member.file_size for member in archive.infolist()), path.name)


def check_text_size(path: Path) -> None:
    """Check the limits in one fast pass, because a line-by-line parser would take far longer to reach them."""
    size = 0
    line_count = 0
    with translate_read_errors(path), _open_uncompressed(path, "rb") as stream:
        while chunk := stream.read(2**20):
            size += len(chunk)
            line_count += chunk.count(b"\n")
            table.UNCOMPRESSED_BYTES.check(size, path.name)
            table.ROWS.check(line_count, path.name)


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Yield the lines of a text file, with universal newlines."""
    for _, text in _read_line_blocks(path, encoding, _CHARACTERS_PER_READ, keep_cells_whole=False):
        yield from io.StringIO(text)


def read_text_chunks(path: Path, encoding: str | None, min_size: int) -> Iterator[tuple[int, str]]:
    """Yield (first line number, text) for chunks of whole lines that never split a quoted cell."""
    for line_number, text in _read_line_blocks(path, encoding, min_size, keep_cells_whole=True):
        yield line_number, text if text.endswith("\n") else text + "\n"


def _open_uncompressed(path: Path, mode: str, **text_options: str) -> IO[Any]:
    return _OPENERS.get(path.suffix.lower(), open)(path, mode, **text_options)


def _read_line_blocks(
    path: Path, encoding: str | None, min_size: int, *, keep_cells_whole: bool
) -> Iterator[tuple[int, str]]:
    first_line = 1
    total_size = 0
    with (
        translate_read_errors(path, LookupError, UnicodeError),
        _open_uncompressed(path, "rt", encoding=encoding or "utf-8", errors="surrogateescape") as stream,
    ):
        while text := stream.read(min_size):
            text = "".join([text, *_read_to_chunk_end(stream, text, path.name, keep_cells_whole)])
            if "\0" in text or not text.isascii():
                if match := _UNDECODABLE.search(text):
                    line_number = first_line + text.count("\n", 0, match.start())
                    raise InputError(
                        f"{path.name}, line {line_number}: this is not {encoding or 'UTF-8'} text; save it as UTF-8, "
                        "or name its encoding, such as --encoding cp1252 or --encoding utf-16."
                    )
                text = text.removeprefix("\ufeff").replace("\n\ufeff", "\n")
            total_size += len(text)
            next_line = first_line + text.count("\n")
            table.UNCOMPRESSED_BYTES.check(total_size, path.name)
            table.ROWS.check(next_line - 1, path.name)
            yield first_line, text
            first_line = next_line


def _read_to_chunk_end(stream: IO[str], text: str, source: str, keep_cells_whole: bool) -> Iterator[str]:
    """Yield the rest of the last line of `text`, and with `keep_cells_whole`, further lines until quotes balance."""
    partial_line_length = len(text) - 1 - text.rfind("\n")
    quote_count = text.count('"') if '"' in text else 0  # the search is much faster than the count
    size = len(text)
    for line_count in range(1, _MAX_LINES_PER_CELL):
        line = stream.readline(table.LINE_LENGTH.maximum + 1)
        table.LINE_LENGTH.check(partial_line_length + len(line), source)
        yield line
        partial_line_length = 0
        quote_count += line.count('"')
        size += len(line)
        is_complete = line_count >= _MIN_CHUNK_LINES and quote_count % 2 == 0
        if not line or not keep_cells_whole or is_complete or size > table.LINE_LENGTH.maximum:
            return
