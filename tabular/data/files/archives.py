"""Open a text file, with decompression and transcoding to UTF-8."""

import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import BinaryIO

import pyarrow as pa

from tabular.data.files.location import Location
from tabular.errors import InputError

COMPRESSION_BY_SUFFIX = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".bz2": "bz2",
    ".zst": "zstd",
    ".zstd": "zstd",
}
UNSUPPORTED_SUFFIXES = {".xlsx", ".xls", ".ods", ".xz", ".7z", ".rar", ".tar", ".tgz"}


@contextmanager
def open_utf8(
    file: Location, encoding: str, prefetch: bool = False
) -> Iterator[tuple[BinaryIO, BinaryIO]]:
    """Yield a stream of the text as UTF-8, and the raw file, whose position measures progress.

    `prefetch` is passed to `Location.open`.
    """
    suffix = file.suffixes[-1]
    if UNSUPPORTED_SUFFIXES.intersection(file.suffixes):
        raise InputError(f"{file}: the format is not supported.", "Save it as CSV or Parquet.")
    with ExitStack() as stack:
        raw_file = stack.enter_context(file.open(prefetch))
        stream: BinaryIO = raw_file
        if suffix == ".zip":
            stream = stack.enter_context(_open_single_member(file, raw_file))
        elif suffix in COMPRESSION_BY_SUFFIX:
            stream = pa.CompressedInputStream(raw_file, COMPRESSION_BY_SUFFIX[suffix])
        if encoding != "utf-8":
            stream = pa.transcoding_input_stream(pa.input_stream(stream), encoding, "utf-8")
        yield stream, raw_file


def _open_single_member(file: Location, raw_file: BinaryIO) -> BinaryIO:
    archive = zipfile.ZipFile(raw_file)
    members = [
        member
        for member in archive.infolist()
        if not member.is_dir() and "__MACOSX" not in member.filename
    ]
    if len(members) != 1:
        raise InputError(
            f"{file} contains {len(members)} files, not one.",
            "Extract it first.",
            file_count=len(members),
        )
    try:
        return archive.open(members[0])  # type: ignore[return-value]
    except RuntimeError as error:  # encrypted, or a compression method that zipfile lacks
        raise InputError(f"{file}: {error}.", "Extract it first.") from None
