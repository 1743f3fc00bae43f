"""The functions that cause the faults. Each runs in a worker process until a timer terminates that process.

No fault outlives its process. Memory belongs to the process, and files are unnamed, so the kernel frees both however
the process exits. Network faults use only loopback sockets that the process opened itself.
"""

import math
import mmap
import os
import random
import resource
import socket
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from oddhost.core.memory import get_available_memory
from oddhost.papers.faults.parameters import KB, MB, FaultParameters, get_disk_budget, get_memory_budget, limit_rate

WORKING_FILE_BYTES = 16 * MB

_MEMORY_CHUNK_BYTES = 4 * MB
_CHUNKS_PER_MEMORY_CHECK = 4
_SURGE_SECONDS = 0.1
_LOOPBACK_ADDRESS = ("127.0.0.1", 0)  # port 0 selects a free port
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # a graceful close would leave the socket in TIME_WAIT for a minute
_HTTP_REQUEST = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"
_HTTP_RESPONSE = b"HTTP/1.1 200 OK\r\nContent-Length: 1000\r\n\r\n" + b"." * 1_000


# CPU


def _exec_stress_ng(parameters: FaultParameters, *options: object) -> None:
    common_options = ["--timeout", str(math.ceil(parameters.seconds)), "--temp-path", tempfile.gettempdir()]
    os.execvp("stress-ng", ["stress-ng", "--quiet", *common_options, *map(str, options)])


def load_cpu(parameters: FaultParameters) -> None:
    """Compute on every available core."""
    core_count = len(os.sched_getaffinity(0))
    _exec_stress_ng(parameters, "--cpu", core_count, "--cpu-load", parameters.scale_amount(90), "--cpu-method", "int64")


def load_cpu_at_low_priority(parameters: FaultParameters) -> None:
    """Compute on every available core with a nice value of 19."""
    os.nice(19)
    load_cpu(parameters)


def force_context_switches(parameters: FaultParameters) -> None:
    """Run two processes that wake each other."""
    _exec_stress_ng(parameters, "--switch", 1, "--switch-freq", parameters.scale_amount(40_000))


def generate_random_bytes(parameters: FaultParameters) -> None:
    """Use system CPU time in the kernel's random number generator."""
    for _ in parameters.generate_ticks(1_200):
        os.urandom(256 * KB)


def spawn_processes(parameters: FaultParameters) -> None:
    """Start processes that exit immediately."""
    for _ in parameters.generate_ticks(600):
        os.waitpid(os.posix_spawnp("true", ["true"], os.environ), 0)


# Memory


def _map_memory(size: int, *, populate: bool) -> mmap.mmap:
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE * populate)


def _allocate_memory(parameters: FaultParameters, ramp_seconds: float, *, populate: bool = True) -> None:
    """Allocate the scaled memory budget over `ramp_seconds`, and hold it.

    Allocation stops when half of the initially free memory is in use, so concurrent faults cannot exhaust the memory.
    """
    chunk_count = max(parameters.scale_amount(get_memory_budget()) // _MEMORY_CHUNK_BYTES, 1)
    min_free_bytes = get_available_memory() // 2
    chunks = []
    for index, _ in zip(range(chunk_count), limit_rate(chunk_count / ramp_seconds), strict=False):
        if index % _CHUNKS_PER_MEMORY_CHECK == 0 and get_available_memory() < min_free_bytes:
            break
        chunks.append(_map_memory(_MEMORY_CHUNK_BYTES, populate=populate))
    parameters.hold_resources()


def leak_memory(parameters: FaultParameters) -> None:
    """Allocate memory at a constant rate for the whole duration."""
    _allocate_memory(parameters, parameters.seconds)


def allocate_memory_at_once(parameters: FaultParameters) -> None:
    """Allocate memory immediately, and hold it."""
    _allocate_memory(parameters, _SURGE_SECONDS)


def overcommit_memory(parameters: FaultParameters) -> None:
    """Reserve virtual memory without touching it."""
    _allocate_memory(parameters, _SURGE_SECONDS, populate=False)


def churn_memory(parameters: FaultParameters) -> None:
    """Map, touch and unmap pages repeatedly."""
    for _ in parameters.generate_ticks(600):
        with _map_memory(MB, populate=False) as pages:
            pages[:: mmap.PAGESIZE] = bytes(MB // mmap.PAGESIZE)


# Disk


def open_unnamed_file(directory: Path, flags: int = 0) -> int:
    """Open an `O_TMPFILE` file in `directory` with the additional `flags`, and return its descriptor."""
    return os.open(directory, os.O_TMPFILE | os.O_RDWR | flags, 0o600)


def _create_random_block(size: int) -> mmap.mmap:
    """Return a page-aligned buffer, as direct I/O requires. It is random, because compression would skip zeros."""
    block = mmap.mmap(-1, size)
    block.write(os.urandom(size))
    return block


def write_and_read_blocks(parameters: FaultParameters) -> None:
    """Write and read large blocks with direct I/O."""
    descriptor, block = open_unnamed_file(parameters.disk_directory, os.O_DIRECT), _create_random_block(MB)
    for index, _ in enumerate(parameters.generate_ticks(60)):
        offset = index * MB % WORKING_FILE_BYTES
        os.pwrite(descriptor, block, offset)
        os.preadv(descriptor, [block], offset)


def read_random_pages(parameters: FaultParameters) -> None:
    """Read pages at random offsets with direct I/O."""
    descriptor, page = open_unnamed_file(parameters.disk_directory, os.O_DIRECT), _create_random_block(4 * KB)
    os.write(descriptor, _create_random_block(MB))
    for _ in parameters.generate_ticks(2_000):
        os.preadv(descriptor, [page], random.randrange(0, MB, len(page)))


def sync_log_lines(parameters: FaultParameters) -> None:
    """Write short lines, with an `fsync` after each."""
    descriptor, line = open_unnamed_file(parameters.disk_directory), os.urandom(200)
    for index, _ in enumerate(parameters.generate_ticks(300)):
        os.pwrite(descriptor, line, index * len(line) % WORKING_FILE_BYTES)
        os.fsync(descriptor)


def fill_disk(parameters: FaultParameters) -> None:
    """Allocate the scaled disk budget, and hold it."""
    directory = parameters.disk_directory
    os.posix_fallocate(open_unnamed_file(directory), 0, parameters.scale_amount(get_disk_budget(directory)))
    parameters.hold_resources()


# Network


def _connect_to_listener(listener: socket.socket) -> tuple[socket.socket, socket.socket]:
    """Return the client and server sockets of a new connection to `listener`."""
    client = socket.create_connection(listener.getsockname())
    server, peer_address = listener.accept()
    while peer_address != client.getsockname():  # a connection from another process
        server.close()
        server, peer_address = listener.accept()
    for endpoint in (client, server):
        endpoint.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
    return client, server


@contextmanager
def _open_connection(listener: socket.socket) -> Iterator[tuple[socket.socket, socket.socket]]:
    client, server = _connect_to_listener(listener)
    with client, server:
        yield client, server


def _transfer_message(sender: socket.socket, receiver: socket.socket, message: bytes) -> None:
    sender.sendall(message)
    receiver.recv(len(message), socket.MSG_WAITALL)


def flood_http(parameters: FaultParameters) -> None:
    """Open a connection for each of many HTTP requests."""
    listener = socket.create_server(_LOOPBACK_ADDRESS)
    for _ in parameters.generate_ticks(1_500):
        with _open_connection(listener) as (client, server):
            _transfer_message(client, server, _HTTP_REQUEST)
            _transfer_message(server, client, _HTTP_RESPONSE)


def transfer_bulk_data(parameters: FaultParameters) -> None:
    """Send data over one TCP connection."""
    message = bytes(32 * KB)
    with _open_connection(socket.create_server(_LOOPBACK_ADDRESS)) as (client, server):
        for _ in parameters.generate_ticks(3_200):
            _transfer_message(client, server, message)


def flood_udp(parameters: FaultParameters) -> None:
    """Send datagrams that are never read, so that the receive buffer overflows."""
    with socket.socket(type=socket.SOCK_DGRAM) as receiver, socket.socket(type=socket.SOCK_DGRAM) as sender:
        receiver.bind(_LOOPBACK_ADDRESS)
        sender.connect(receiver.getsockname())
        for _ in parameters.generate_ticks(20_000):
            sender.send(bytes(64))


def leak_sockets(parameters: FaultParameters) -> None:
    """Open connections, and leave them idle."""
    _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    listener = socket.create_server(_LOOPBACK_ADDRESS)
    connection_count = parameters.scale_amount(min(1_000, max_open_files // 3))
    _connections = [_connect_to_listener(listener) for _ in range(connection_count)]
    parameters.hold_resources()
