"""The archive: versions in object storage or a folder. docs/archive-format.md states what is stored."""
