"""The most that a file may claim. Each is well above real use, and stops a corrupt header from exhausting memory."""

MAX_ELEMENTS = 2**31
MAX_RANK = 8
MAX_LAYERS = 100_000
MAX_NESTING = 64
MAX_ARCHIVE_BYTES = 8 * 2**30  # Unpacked.
MAX_ARCHIVE_ENTRIES = 200_000
