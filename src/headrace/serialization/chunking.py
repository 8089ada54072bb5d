"""Content-defined chunking: JSON texts with a long common substring get mostly the same chunks."""

import re
from collections.abc import Iterator
from typing import Final
from zlib import crc32

# A chunk may end before a comma or an escape. The hash of what follows chooses among those.
_BOUNDARY: Final = re.compile(rb"[,\\].{32}")


def split_chunks(text: str) -> Iterator[str]:
    """Yield the chunks of `text`.

    Their length grows with the square root of `len(text)`, which balances the size of a list of
    their keys against the size of the chunks that an edit replaces.
    """
    unit = 1 << (4 * len(text)).bit_length() // 2
    data = text.encode("ascii", "replace")  # One byte for each character.
    start = 0
    while start < len(text):
        end = start + 3 * unit
        if candidates := _BOUNDARY.findall(data, start + unit // 2, end):
            end = data.index(min(candidates, key=crc32), start + unit // 2)
        yield text[start:end]
        start = end
