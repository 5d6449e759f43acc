"""Computing a draft's checksums, with the work shared among the ranks."""

from pathlib import Path

import msgspec

from consumers.trainer.client.snapshot import Snapshot
from consumers.trainer.client.writer_group import WriterGroup
from schemas.runtime.checksums import Checksums, hash_pieces, join_hashes, list_files, pieces_of
from schemas.runtime.files import writing
from schemas.runtime.shared_files import forget_misses


def seal(snapshot: Snapshot, draft: Path, group: WriterGroup) -> Checksums:
    """Finish a draft that every rank has written, and return the checksums of all its files. A collective.

    A rank hashes the files that the snapshot says are its own, which are still in its node's page cache. The ranks
    share out the pieces of the rest.
    """
    with group.together(), writing(draft):
        own = snapshot.checksums(draft) if snapshot.checksums else {}
    known: Checksums = {}
    for part in group.exchange(msgspec.msgpack.encode(own)):
        known |= msgspec.msgpack.decode(part, type=Checksums)

    sizes: dict[str, int] = {}
    with group.together(), writing(draft):
        if group.rank == 0:
            if snapshot.finish:
                snapshot.finish(draft)
            sizes = {name: (draft / name).stat().st_size for name in list_files(draft) if name not in known}
    sizes = msgspec.msgpack.decode(group.exchange(msgspec.msgpack.encode(sizes))[0])

    pieces = pieces_of(sizes)
    with group.together(), writing(draft):
        share = pieces[len(pieces) * group.rank // group.size : len(pieces) * (group.rank + 1) // group.size]
        for name in {piece.name for piece in share}:
            forget_misses(draft / name, below=draft)
        hashes = hash_pieces(draft, share)
    shares = map(msgspec.msgpack.decode, group.exchange(msgspec.msgpack.encode(hashes)))
    return known | join_hashes(sizes, [digest for share in shares for digest in share])
