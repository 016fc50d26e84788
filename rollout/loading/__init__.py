"""Loads (protocol/loads.py): finding a version on the disk, with peers or in object storage, and lending one."""
