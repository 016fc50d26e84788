"""Loads (protocol/loads.py): versions that a replica gets for itself, from its disk, its peers or object storage.

finder.py     its rank 0 chooses the version and the tier
stored.py     each rank reads its own part from the disk or from object storage
peers.py      or rank 0 asks other replicas to write it, in messages.py
lender.py     which they do, from the versions in lendable.py
"""
