"""Hashes that stored data depends on. Their results never change."""

import hashlib
import struct


def digest(*parts: str, length: int = 16) -> str:
    """Hex digits that tell names apart where a broker makes an adapter shorten or flatten them."""
    return hashlib.sha256("\0".join(parts).encode(errors="surrogatepass")).hexdigest()[:length]


def partition_for(key: str, partitions: int) -> int:
    """The partition of a key: murmur2 of its UTF-8, as Kafka's Java client computes it."""
    data = key.encode(errors="surrogateescape")
    mask, multiplier = 0xFFFFFFFF, 0x5BD1E995
    whole = len(data) & ~3
    state = 0x9747B28C ^ len(data)
    for (word,) in struct.iter_unpack("<I", data[:whole]):
        word = word * multiplier & mask
        word = (word ^ word >> 24) * multiplier & mask
        state = (state * multiplier & mask) ^ word
    if whole < len(data):
        state = (state ^ int.from_bytes(data[whole:], "little")) * multiplier & mask
    state = (state ^ state >> 13) * multiplier & mask
    return ((state ^ state >> 15) & 0x7FFFFFFF) % partitions
