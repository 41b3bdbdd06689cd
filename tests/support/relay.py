"""ssh's ProxyCommand in tests of a remote cluster: `relay.py FOLDER HOST`. It is the line, and can be cut.

It adds what it carries to the sizes of FOLDER/up and FOLDER/down. While FOLDER/cut exists it carries nothing, and it
makes that file itself once FOLDER/up has grown to the number in FOLDER/limit.
"""

import os
import select
import socket
import sys
from pathlib import Path

folder = Path(sys.argv[1])
cut, limit = folder / "cut", folder / "limit"
far = socket.create_connection((sys.argv[2], 22)).detach()
while not cut.exists():
    for source in select.select([0, far], [], [], 0.05)[0]:
        if not (content := os.read(source, 1 << 16)):
            sys.exit()
        counter = folder / ("up" if source == 0 else "down")
        os.truncate(counter, counter.stat().st_size + len(content))
        while content:
            content = content[os.write(far if source == 0 else 1, content) :]
    if limit.exists() and (folder / "up").stat().st_size > int(limit.read_text()):
        limit.rename(cut)
