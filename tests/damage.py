"""Seeded damage to files, and what every reader promises about it.

A reader either returns, or raises its own error with one line that names the file. It does so
quickly, in little memory, and without warnings from NumPy. `--seeds` tries more damage.
"""

import contextlib
import faulthandler
import re
import resource
import struct
import sys
import time
import tracemalloc
import warnings
import zlib

import numpy as np

MAX_SECONDS = 2  # of CPU time, for one read of a few kilobytes
HUNG_SECONDS = 300  # after which the process ends, since nothing else stops a loop in native code
MAX_BYTES = 2**27
MAX_MESSAGE = 700

NUMBER = re.compile(rb"-?\d+(\.\d+)?(e-?\d+)?")
ODD_VALUES = b'0 -1 0.5 1e-320 1e38 1e300 1e999 nan NaN null true [] {} "" "a\\nb"'.split()
ODD_VALUES += [b"9" * digits for digits in (6, 9, 13, 20, 400, 5000)] + [b"[" * 20_000]
ODD_WORDS = [struct.pack("<I", n) for n in (0, 1, 2**28 - 1, 2**31 - 1, 2**31, 2**32 - 1)]
ODD_WORDS += [struct.pack("<d", x) for x in (0, 1e-320, 1e38, 1e300, np.inf, np.nan)]


def damaged(content, rng):
    """`content` with one random fault. Most fall near the start, where headers are."""
    reach = min(len(content), 800) if rng.random() < 0.7 else len(content)
    at, pick = int(rng.integers(reach)), lambda items: items[rng.integers(len(items))]
    numbers = list(NUMBER.finditer(content, 0, reach))
    match rng.integers(9 if numbers else 6):
        case 0:
            return content[:at]
        case 1:
            return content[:at] + bytes([content[at] ^ 1 << rng.integers(8)]) + content[at + 1 :]
        case 2:
            return content[:at] + rng.bytes(1) + content[at + 1 :]
        case 3:
            word = pick(ODD_WORDS)
            return content[:at] + word + content[at + len(word) :]
        case 4:
            return content[:at] + content[at + rng.integers(1, 30) :]
        case 5:  # a line is lost or repeated
            start, end = content.rfind(b"\n", 0, at) + 1, content.find(b"\n", at) + 1
            end = end or len(content)
            return content[:start] + content[start:end] * pick([0, 2]) + content[end:]
    start, end = pick(numbers).span()
    return content[:start] + pick(ODD_VALUES) + content[end:]


def claiming_size(image, side):
    """The bytes of a PNG or a baseline JPEG, whose header now says `side` x `side` pixels."""
    if image.startswith(b"\x89PNG"):
        chunk = b"IHDR" + struct.pack(">II", side, side) + image[24:29]
        return image[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + image[33:]
    at = image.index(b"\xff\xc0") + 5
    return image[:at] + struct.pack(">HH", side, side) + image[at + 4 :]


@contextlib.contextmanager
def _bounded():
    """tracemalloc sees arrays that are never touched, and the resident size sees native code."""
    resident = lambda: 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    before, start = resident(), time.process_time()
    faulthandler.dump_traceback_later(HUNG_SECONDS, exit=True, file=sys.__stderr__)
    tracemalloc.start()
    try:
        yield
        allocated = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        faulthandler.cancel_dump_traceback_later()
    assert max(allocated, resident() - before) < MAX_BYTES
    assert time.process_time() - start < MAX_SECONDS


def assert_survives_damage(file, read, error, seed, *, names=None, cases=20):
    """Damages `file` in `cases` ways, and calls `read()` on each. The file is then restored.

    Args:
        file: The path of an intact file.
        read: Reads it, and may assert that what it gets is sound.
        error: The one exception that `read` may raise.
        seed: Chooses the damage, together with the file's name.
        names: Text that every message must hold. The default is the file's path.
        cases: How many damaged copies to try.
    """
    content, rng = file.read_bytes(), np.random.default_rng([seed, *file.name.encode()])
    with warnings.catch_warnings(action="ignore"):
        read()  # which also keeps imports and compilation out of the measurements
        warnings.simplefilter("error", RuntimeWarning)
        for _ in range(cases):
            file.write_bytes(damaged(content, rng))  # a failure leaves it there, to be looked at
            with _bounded():
                try:
                    read()
                except error as refusal:
                    line = str(refusal)
                    assert len(line.splitlines()) == 1 and 10 < len(line) < MAX_MESSAGE, line
                    assert str(file if names is None else names) in line
    file.write_bytes(content)
