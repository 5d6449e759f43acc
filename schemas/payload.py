"""How an event names bulk bytes."""

from typing import Annotated

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0)]
PayloadName = Annotated[str, Meta(pattern=r"\A(groups|batches)/[0-9]{1,12}/[0-9a-f]{32}\Z")]
"""Kind, bucket and file. It is a path under `payloads/`, and the pattern keeps it there."""

GROUPS_PER_BUCKET = 64
"""The groups in the smallest bucket. Whatever its size, bucket `n` holds no group from `(n + 1) * GROUPS_PER_BUCKET` on."""
STEPS_PER_BUCKET = 4
"""A bucket has the groups of up to this many steps. Larger buckets mean fewer files, which are deleted later."""
MAX_EXTENT_BYTES = 4 << 30
"""A reader makes room for an extent before it has seen a byte of it. A million tokens' routes take about 1 GB."""


class Extent(Struct, frozen=True, array_like=True, gc=False):
    """A range of a payload that is read and checked by itself."""

    offset: Annotated[int, Meta(ge=0, le=1 << 48)]
    """In the payload's file, or in its inline bytes."""
    size: Annotated[int, Meta(ge=0, le=MAX_EXTENT_BYTES)]
    checksum: int
    """XXH3, 64 bits."""


class Payload(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """Bytes that are `inline`, in chunks `on_bus`, or else in the run directory's file of this name.

    The file may hold other payloads too. The recorder copies a payload from the bus to the place that it names.
    """

    name: PayloadName
    extents: list[Extent]
    inline: bytes | None = None
    on_bus: bool = False

    @property
    def size(self) -> int:
        return sum(extent.size for extent in self.extents)

    def part(self, index: int) -> "Payload":
        """One extent, as a payload that can be named in another event."""
        extent = self.extents[index]
        if self.inline is None:
            return Payload(name=self.name, extents=[extent], on_bus=self.on_bus)
        inline = self.inline[extent.offset : extent.offset + extent.size]
        return Payload(name=self.name, extents=[Extent(0, extent.size, extent.checksum)], inline=inline)


def group_bucket(group: int, groups_per_step: int = 1) -> str:
    """The bucket of a group's payload.

    Payloads are deleted a bucket at a time, which also takes those that a crash left without an event. A bucket is
    numbered after its last group, so deleting needs no knowledge of the `groups_per_step` that it was written with.
    """
    size = bucket_groups(groups_per_step)
    last_group = (group // size + 1) * size - 1
    return f"groups/{last_group // GROUPS_PER_BUCKET:06}"


def bucket_groups(groups_per_step: int) -> int:
    """How many groups share a bucket."""
    return max(1, STEPS_PER_BUCKET * groups_per_step // GROUPS_PER_BUCKET) * GROUPS_PER_BUCKET


def batch_bucket(step: int) -> str:
    return f"batches/{step:06}"
