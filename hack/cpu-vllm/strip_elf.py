"""Cut symbols and debug data off 64-bit shared libraries, in place. Slim base images have no `strip`."""

import struct
import sys
from pathlib import Path


def strip(path: Path) -> None:
    """Keep only what the program headers name, which is all that the loader reads."""
    with path.open("r+b") as file:
        header = bytearray(file.read(64))
        table, entry_size, entries = struct.unpack_from("<32xQ14xHH", header)
        end = table + entry_size * entries
        for index in range(entries):
            file.seek(table + entry_size * index)
            offset, size = struct.unpack("<8xQ16xQ", file.read(40))
            end = max(end, offset + size)
        header[40:48] = bytes(8)  # e_shoff
        header[60:64] = bytes(4)  # e_shnum and e_shstrndx
        file.seek(0)
        file.write(header)
        file.truncate(end)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        strip(Path(name))
