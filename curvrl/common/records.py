"""The checksummed record format (TFRecord) in which TensorBoard stores its events."""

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
    """Frame `payload` as one record."""
    return _header(len(payload)) + payload + _checksum(payload)


def intact_records(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Yield the start, end and payload of each record with valid checksums. Damage shows as a gap between records."""
    start = 0
    while start + _HEADER_SIZE <= len(data):
        (length,) = _LENGTH.unpack_from(data, start)
        payload_start = start + _HEADER_SIZE
        end = payload_start + length + _CHECKSUM.size
        if end <= len(data) and data.startswith(_header(length), start):
            payload = data[payload_start : payload_start + length]
            if data.startswith(_checksum(payload), payload_start + length):
                yield start, end, payload
                start = end
                continue
        next_candidate = _POSSIBLE_LENGTH.search(data, start + 1)
        if next_candidate is None:
            return
        start = next_candidate.start()


@functools.lru_cache(maxsize=1024)
def _header(length: int) -> bytes:
    return _LENGTH.pack(length) + _checksum(_LENGTH.pack(length))


def _checksum(data: bytes) -> bytes:
    """Return the masked CRC-32C of TensorFlow's record format: rotated by 15 bits, plus a constant."""
    crc = google_crc32c.value(data)
    return _CHECKSUM.pack(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
