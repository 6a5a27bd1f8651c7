"""A dump directory: its file names, scanning, renaming and writing."""
