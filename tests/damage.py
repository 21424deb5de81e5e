"""What a crash, a failing disk or a cleaner does to a file."""

import os
from pathlib import Path


def flip_a_byte(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 0x10
    file.write_bytes(content)


def fill_with_zeros(file):
    file.write_bytes(bytes(file.stat().st_size))


def cut_short(file):
    os.truncate(file, file.stat().st_size // 2)


DAMAGES = [flip_a_byte, fill_with_zeros, cut_short, Path.unlink]
