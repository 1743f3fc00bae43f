"""The experiment's background workload: a web server with varying traffic, and a batch job.

`python -m oddhost.papers.experiment.workload SEED DIRECTORY` runs until it is killed. Its files are unnamed.
"""

import gzip
import math
import os
import random
import sys
import tempfile
import threading
import time
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_PAGES = [os.urandom(2_000 * size).hex().encode() for size in range(1, 21)]


class _PageHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        page = gzip.compress(_PAGES[int(self.path[1:])], 1)
        self.send_response(200)
        self.send_header("Content-Length", str(len(page)))
        self.end_headers()
        self.wfile.write(page)

    def log_message(self, *_: object) -> None:
        pass


def _generate_traffic(port: int, rng: random.Random) -> None:
    """Open 9 to 31 connections a second, each for one to six pages. The rate is the sum of two sinusoids."""
    start_time, phase = time.monotonic(), rng.uniform(0, math.tau)
    next_visit_time = start_time
    while True:
        connection = HTTPConnection("127.0.0.1", port)
        for _ in range(rng.randint(1, 6)):
            connection.request("GET", f"/{rng.randrange(len(_PAGES))}")
            connection.getresponse().read()
        connection.close()
        elapsed = next_visit_time - start_time
        next_visit_time += rng.expovariate(20 + 7 * math.sin(elapsed / 41 + phase) + 4 * math.sin(elapsed / 7))
        time.sleep(max(next_visit_time - time.monotonic(), 0))


def _archive_logs(directory: str, rng: random.Random) -> None:
    """Compress and sync 1 to 8 MB of text every few seconds."""
    while True:
        with tempfile.TemporaryFile(dir=directory) as archive:
            archive.write(gzip.compress(os.urandom(rng.randrange(500_000, 4_000_000)).hex().encode(), 4))
            archive.flush()
            os.fsync(archive.fileno())
        time.sleep(rng.uniform(1, 8))


def _exit_on_thread_error(failure: threading.ExceptHookArgs) -> None:
    """End the process, because a recording with only part of the workload would be a different experiment."""
    print(failure.exc_value, file=sys.stderr, flush=True)
    os._exit(1)


def main(seed: str, directory: str) -> None:
    """Run the workload, with the batch job's files in `directory`."""
    threading.excepthook = _exit_on_thread_error
    server = ThreadingHTTPServer(("127.0.0.1", 0), _PageHandler)
    threading.Thread(target=_generate_traffic, args=(server.server_port, random.Random(f"web {seed}"))).start()
    threading.Thread(target=_archive_logs, args=(directory, random.Random(f"batch {seed}"))).start()
    server.serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
