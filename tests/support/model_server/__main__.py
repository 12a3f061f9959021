"""Prints the server's URL, and serves until standard input closes.

The optional argument is a JSON list of replies, each a string or the fields of a `Reply`.
"""

import json
import sys

from tests.support.model_server import ModelServer, Reply

if __name__ == "__main__":
    replies = json.loads(sys.argv[1]) if len(sys.argv) > 1 else []
    with ModelServer(
        [Reply(**reply) if isinstance(reply, dict) else reply for reply in replies], record=False
    ) as server:
        print(server.url, flush=True)
        sys.stdin.read()
