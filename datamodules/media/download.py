"""Downloads media into the cache, for users who have turned that on."""

import errno
import os
import socket
import ssl
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

from mmrl.records.sample import Sample
from mmrl.utils.errors import RecordError, brief
from mmrl.utils.internal_errors import InternalError, as_internal_error, needed, raise_if_internal

from .. import limits
from ..cache import cached, digest

_NO_NETWORK = {errno.ENETDOWN, errno.ENETUNREACH, socket.EAI_AGAIN}
# A dead domain can fail just as a machine with no network does. So each response excuses a few such failures.
_EXCUSED = 10
_excuses_left = 0


def is_url(source: Any) -> bool:
    return isinstance(source, str) and source[:8].lower().startswith(("http://", "https://"))


def reject_url(url: str) -> NoReturn:
    raise RecordError(
        f"{url[:200]!r} is a URL, and media are not downloaded unless you ask. Download it and give its path, "
        "or set --data.fetch_urls true if you trust the dataset's URLs."
    )


def with_local_media(sample: Sample) -> Sample:
    """The sample with each URL replaced by its copy, which rewards and reports can then open too."""
    return replace(sample, images=local_copy(sample.images), videos=local_copy(sample.videos))


def local_copy(source: Any) -> Any:
    """A source with each URL in it downloaded."""
    if isinstance(source, list):
        return [local_copy(each) for each in source]
    if isinstance(source, dict):
        return {key: local_copy(value) for key, value in source.items()}
    if not is_url(source):
        return source
    return str(cached(f"downloads/{digest(source)}", lambda copy: _download(source, copy)))


def _download(url: str, copy: Path) -> None:
    with needed("httpx2", "Downloading media"):
        import httpx2 as httpx

    task, seconds, most = f"Downloading {url[:200]!r}", limits.MAX_DOWNLOAD_SECONDS, limits.MAX_DOWNLOAD_BYTES
    done: Future[None] = Future()
    try:
        client = httpx.Client(headers={"User-Agent": "mmrl"}, timeout=seconds + 1, verify=ssl.create_default_context())
    except Exception as error:  # such as a bad proxy setting
        raise as_internal_error(task, error) from None

    def transfer(file: BinaryIO) -> None:
        global _excuses_left
        try:
            with client, client.stream("GET", url, follow_redirects=True) as response:
                _excuses_left = _EXCUSED
                if not response.is_success:
                    raise ValueError(f"HTTP {response.status_code} {response.reason_phrase}")
                for chunk in response.iter_bytes():
                    if max(file.tell() + len(chunk), int(response.headers.get("Content-Length", 0))) > most:
                        raise ValueError(f"it is over the limit of {most:,} bytes")
                    file.write(chunk)
            done.set_result(None)
        except Exception as error:
            done.set_exception(error)

    try:
        # httpx's timeout restarts with each byte, so a server that trickles needs a deadline from outside.
        with copy.open("wb") as file:
            threading.Thread(target=transfer, args=(file,), daemon=True).start()
            done.result(seconds)
        return
    except TimeoutError:
        cause = f"it took over the limit of {seconds:g} s"
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, OverflowError) as error:
        _raise_iflocal_copy(task, error)
        cause = brief(error).removeprefix("ValueError: ")
    except Exception as error:
        raise as_internal_error(task, error) from None
    raise RecordError(f"{url[:200]!r} cannot be downloaded ({cause}). Correct the URL, or remove the record.")


def _raise_iflocal_copy(task: str, error: BaseException) -> None:
    """Raise an ``InternalError`` if the cause is this machine, on which every URL would fail alike."""
    global _excuses_left
    for cause in _causes(error):
        raise_if_internal(task, cause)
        if isinstance(cause, ssl.SSLCertVerificationError) and not _has_ca_bundle():
            raise InternalError(
                f"{task} failed ({brief(error)}), since this machine has no CA certificates. Install ca-certificates, "
                "or set SSL_CERT_FILE to a CA bundle."
            )
        if isinstance(cause, OSError) and cause.errno in _NO_NETWORK and (_excuses_left := _excuses_left - 1) < 0:
            raise InternalError(
                f"{task} failed ({brief(error)}), and this machine seems to have no network. Connect it, or fill "
                "MMRL_CACHE with `mmrl check --fetch_urls` on another. If it is online, remove that URL's record."
            )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _has_ca_bundle() -> bool:
    folder = ssl.get_default_verify_paths().capath  # OpenSSL reads it only on demand
    return bool(ssl.create_default_context().get_ca_certs() or (folder and os.listdir(folder)))
