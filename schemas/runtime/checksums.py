"""Checksums of a directory of weights or of a checkpoint.

The directory's `CHECKSUM_FILE` lists each file's size, and an XXH3 hash for each piece of 64 MiB. Threads and ranks
share out the pieces. The event that announces the directory has the hash of that list, so a lost list is damage too.
"""

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple, Self

import msgspec
from xxhash import xxh3_64, xxh3_64_hexdigest

from schemas.errors import DamageError
from schemas.runtime.shared_files import forget_misses

CHECKSUM_FILE = ".checksums.json"
"""Hidden, so that a run which starts from a published model does not carry it over."""
PIECE_BYTES = 64 << 20
_READ_BYTES = 8 << 20
"""Large, because a thread has to win the interpreter back from training after each read."""
_THREADS = 8
"""A network file system gives its bandwidth only to several readers."""
_GONE = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


class FileChecksum(msgspec.Struct, frozen=True):
    size: Annotated[int, msgspec.Meta(ge=0)]
    xxh3: list[str]
    """One for each piece. An empty file has one piece."""

    def __post_init__(self) -> None:
        if len(self.xxh3) != max(-(-self.size // PIECE_BYTES), 1):
            raise ValueError(f"{len(self.xxh3)} hashes do not fit {self.size} bytes")


Checksums = dict[str, FileChecksum]
"""By the file's path within the directory."""


class Piece(NamedTuple):
    name: str
    offset: int


def pieces_of(sizes: dict[str, int]) -> list[Piece]:
    return [Piece(name, offset) for name, size in sizes.items() for offset in range(0, max(size, 1), PIECE_BYTES)]


def hash_pieces(directory: Path, pieces: Sequence[Piece]) -> list[str]:
    def hash_piece(piece: Piece) -> str:
        return _hash_piece(directory / piece.name, piece.offset)

    with ThreadPoolExecutor(_THREADS, "checksums") as pool:
        return list(pool.map(hash_piece, pieces))


def join_hashes(sizes: dict[str, int], hashes: Sequence[str]) -> Checksums:
    """Sort the hashes of `pieces_of(sizes)` by their files."""
    by_name: dict[str, list[str]] = {name: [] for name in sizes}
    for piece, digest in zip(pieces_of(sizes), hashes, strict=True):
        by_name[piece.name].append(digest)
    return {name: FileChecksum(size, by_name[name]) for name, size in sizes.items()}


def hash_files(directory: Path, names: Iterable[str]) -> Checksums:
    sizes = {name: (directory / name).stat().st_size for name in names}
    return join_hashes(sizes, hash_pieces(directory, pieces_of(sizes)))


def list_files(directory: Path) -> list[str]:
    """Name the files that have checksums: all but the list itself, which a user's code may have copied in."""
    names = (path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())
    return sorted(name for name in names if name != CHECKSUM_FILE)


def write_checksums(directory: Path, checksums: Checksums) -> str:
    """Write the list, and return its own hash for the event."""
    content = msgspec.json.encode(checksums, order="sorted") + b"\n"
    (directory / CHECKSUM_FILE).unlink(missing_ok=True)  # A copied one may be a link to another directory's.
    (directory / CHECKSUM_FILE).write_bytes(content)
    return xxh3_64_hexdigest(content)


def read_checksums(directory: Path, list_hash: str) -> Checksums | None:
    """Read the list. Without `list_hash`, a directory may be from before there were checksums, and then gives None.

    Raises `DamageError`.
    """
    path = directory / CHECKSUM_FILE
    forget_misses(path, below=directory.parent.parent)
    try:
        content = path.read_bytes()
    except _GONE:
        if not list_hash:
            return None
        raise DamageError(f"{path if directory.is_dir() else directory} is missing") from None
    if list_hash and xxh3_64_hexdigest(content) != list_hash:
        raise DamageError(f"{path} fails its checksum")
    try:
        checksums = msgspec.json.decode(content, type=Checksums)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DamageError(f"{path} is damaged: {error}") from None
    if any(name.startswith("/") or ".." in name.split("/") or "\0" in name for name in checksums):
        raise DamageError(f"{path} names a file outside its directory")
    return checksums


def verify_files(directory: Path, checksums: Checksums, *, share: int = 0, shares: int = 1) -> None:
    """Raise `DamageError` if a file is missing, cut or changed. Each of `shares` processes checks a run of the pieces.

    Any other failure to read raises `OSError`: the bytes may well be there, so nothing may be given up for it.
    """
    pieces = pieces_of({name: checksum.size for name, checksum in checksums.items()})
    pieces = pieces[len(pieces) * share // shares : len(pieces) * (share + 1) // shares]
    try:
        for name in dict.fromkeys(piece.name for piece in pieces):
            if (size := (directory / name).stat().st_size) != checksums[name].size:
                raise DamageError(f"{directory / name} has {size} bytes, and {checksums[name].size} were written")
        hashes = hash_pieces(directory, pieces)
    except _GONE as error:
        raise DamageError(f"{error.filename} is missing") from None
    for piece, digest in zip(pieces, hashes, strict=True):
        if digest != checksums[piece.name].xxh3[piece.offset // PIECE_BYTES]:
            where = f" in the piece from byte {piece.offset}" if len(checksums[piece.name].xxh3) > 1 else ""
            raise DamageError(f"{directory / piece.name} fails its checksum{where}")


def verify_directory(directory: Path, list_hash: str, *, share: int = 0, shares: int = 1) -> bool:
    """`verify_files` for a directory that has to exist. Returns False if it has no checksums, and needs none."""
    checksums = read_checksums(directory, list_hash)
    if checksums is None:
        if not directory.is_dir():
            raise DamageError(f"{directory} is missing")
        return False
    verify_files(directory, checksums, share=share, shares=shares)
    return True


@dataclass(frozen=True)
class FileState:
    """What changes whenever a file is written to or replaced. Hard links to one file have the same."""

    inode: int
    size: int
    modified_ns: int

    @classmethod
    def of(cls, path: Path) -> Self:
        try:
            found = path.stat()
        except _GONE:
            raise DamageError(f"{path} is missing") from None
        return cls(found.st_ino, found.st_size, found.st_mtime_ns)


def _hash_piece(path: Path, offset: int) -> str:
    digest = xxh3_64()
    with path.open("rb", buffering=0) as file:
        left = max(min(os.fstat(file.fileno()).st_size - offset, PIECE_BYTES), 0)
        buffer = memoryview(bytearray(min(left, _READ_BYTES)))
        file.seek(offset)
        while left and (count := file.readinto(buffer[:left])):
            digest.update(buffer[:count])
            left -= count
    return digest.hexdigest()
