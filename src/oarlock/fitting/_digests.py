"""The digests by which a run recognises its data. A job's processes each hash a share of it."""

import hashlib
import io
from collections.abc import Sequence

import jax

from oarlock._base.arithmetic import ceil_div
from oarlock.data.sources import FileSource, Source
from oarlock.data.threads import in_parallel
from oarlock.runtime.sharing import gather_large, shares

#: Stored digests depend on this size.
_BLOCK_BYTES = 2**20
_HASH_BYTES = 32


def digests(sources: Sequence[Source]) -> list[str]:
    """Returns a digest of each source. All processes call this together, with equal sizes.

    A file's is the SHA-256 of its blocks' SHA-256s, since one of the whole cannot be divided.
    """
    files = [source for source in sources if isinstance(source, FileSource)]
    blocks = [(file, start) for file in files for start in range(0, file.size, _BLOCK_BYTES)]
    sizes = [min(file.size - start, _BLOCK_BYTES) for file, start in blocks]
    own = in_parallel(lambda block: _hash_block(*block), blocks[shares(sizes)[jax.process_index()]])
    hashes = io.BytesIO(b"".join(part.data for part in gather_large(b"".join(own))))

    def digest(source: Source) -> str:
        if not isinstance(source, FileSource):
            return source.digest()
        count = ceil_div(source.size, _BLOCK_BYTES)
        return hashlib.sha256(hashes.read(count * _HASH_BYTES)).hexdigest()

    return list(map(digest, sources))


def _hash_block(source: FileSource, start: int) -> bytes:
    with source.path.open("rb") as file:
        file.seek(start)
        return hashlib.sha256(file.read(min(source.size - start, _BLOCK_BYTES))).digest()
