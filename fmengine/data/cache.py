"""What is kept in the cache for a data set's files, and when it goes."""

import hashlib
from pathlib import Path


def identity(file: Path) -> str:
    """Names what is cached for a file, for as long as the file stays as it is."""
    status = file.stat()
    facts = (str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]
