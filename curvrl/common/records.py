"""The checksummed records in which TensorBoard keeps its events."""

import functools
import re
import struct
from collections.abc import Iterator

import google_crc32c

# A record is its length and that length's checksum, then its bytes and their checksum.
_LENGTH = struct.Struct("<Q")
_CHECKSUM = struct.Struct("<I")
_HEADER_SIZE = _LENGTH.size + _CHECKSUM.size
_POSSIBLE_LENGTH = re.compile(rb"(?!\0{4}).{4}\0{4}", re.DOTALL)


def record(payload: bytes) -> bytes:
    return _header(len(payload)) + payload + _checksum(payload)


def sound_records(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    """The start, end and payload of each record whose checksums hold. Damage shows as a gap between two."""
    start = 0
    while start + _HEADER_SIZE <= len(data):
        (length,) = _LENGTH.unpack_from(data, start)
        body = start + _HEADER_SIZE
        end = body + length + _CHECKSUM.size
        if end <= len(data) and data.startswith(_header(length), start):
            payload = data[body : body + length]
            if data.startswith(_checksum(payload), body + length):
                yield start, end, payload
                start = end
                continue
        following = _POSSIBLE_LENGTH.search(data, start + 1)
        if following is None:
            return
        start = following.start()


@functools.lru_cache(maxsize=1024)
def _header(length: int) -> bytes:
    return _LENGTH.pack(length) + _checksum(_LENGTH.pack(length))


def _checksum(data: bytes) -> bytes:
    """CRC-32C, rotated and offset as TensorFlow's record format has it."""
    crc = google_crc32c.value(data)
    return _CHECKSUM.pack(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
