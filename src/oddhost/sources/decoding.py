"""The conversion of input bytes to text: UTF-8, unless a byte-order mark specifies UTF-16."""

from collections.abc import Iterable, Iterator

import webencodings


def decode_chunks(chunks: Iterable[bytes], errors: str = "strict") -> Iterator[str]:
    """Decode consecutive chunks of one text, without its byte-order mark. `errors` is as for `bytes.decode`."""
    texts, _ = webencodings.iter_decode(chunks, "utf-8", errors)
    yield from texts


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Decode a whole text, without its byte-order mark. `errors` is as for `bytes.decode`."""
    return "".join(decode_chunks([data], errors))
