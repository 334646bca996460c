"""Downloads media into the cache, for users who have turned that on."""

import threading
import urllib.request
from dataclasses import replace
from http.client import HTTPException
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import quote

from mmrl.records.sample import Sample
from mmrl.utils.blame import ours, raise_if_ours
from mmrl.utils.errors import RecordError, brief

from .. import limits
from ..cache import cached, digest


def is_url(source: Any) -> bool:
    return isinstance(source, str) and source[:8].lower().startswith(("http://", "https://"))


def refuse_url(url: str) -> NoReturn:
    raise RecordError(
        f"{url[:200]!r} is a URL, and media are not fetched unless you ask. Download it and give its path, "
        "or set --data.fetch_urls true if you trust the dataset's addresses."
    )


def with_local_media(sample: Sample) -> Sample:
    """The sample with each URL replaced by its copy, which rewards and reports can then open too."""
    return replace(sample, images=_local(sample.images), videos=_local(sample.videos))


def _local(source: Any) -> Any:
    if isinstance(source, list):
        return [_local(each) for each in source]
    if isinstance(source, dict):
        return {key: _local(value) for key, value in source.items()}
    if not is_url(source):
        return source
    return str(cached(f"downloads/{digest(source)}", lambda copy: _download(source, copy)))


class _WebRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *args: Any) -> Any:
        if not is_url(args[-1]):
            raise ValueError("it redirects to an address that is not HTTP")
        return super().redirect_request(*args)


def _download(url: str, copy: Path) -> None:
    seconds, most = limits.MAX_DOWNLOAD_SECONDS, limits.MAX_DOWNLOAD_BYTES
    outcome: list[str | Exception] = []

    def transfer(file: Any) -> None:
        try:
            request = urllib.request.Request(quote(url, safe="%/:=&?~#+!$,;'@()*[]"), headers={"User-Agent": "mmrl"})
            with urllib.request.build_opener(_WebRedirects).open(request, timeout=seconds + 1) as response:
                while file.tell() + (response.length or 0) <= most:
                    if not (piece := response.read1(2**16)):
                        outcome.append("the server broke off" if response.length else "")
                        return
                    file.write(piece)
                outcome.append(f"it is over the limit of {most:,} bytes")
        except Exception as error:  # judged below, since a thread's exception reaches nobody
            outcome.append(error)

    # A socket's timeout starts anew with each byte, so a server that trickles needs a limit from outside.
    with copy.open("wb") as file:
        thread = threading.Thread(target=transfer, args=(file,), daemon=True)
        thread.start()
        thread.join(seconds)
        fault = outcome[0] if outcome else f"it took over the limit of {seconds:g} s"
    if isinstance(fault, Exception):
        fault = _against_the_address(url, fault)
    if fault:
        raise RecordError(f"{url[:200]!r} cannot be fetched ({fault}). Correct the address, or take the record out.")


def _against_the_address(url: str, error: Exception) -> str:
    """The error in brief. One that says nothing against the address is raised instead."""
    task, reason = f"Fetching {url[:200]!r}", getattr(error, "reason", None)
    lacks_ssl = reason == "unknown url type: https"
    if lacks_ssl or not isinstance(error, OSError | ValueError | HTTPException):
        raise ours(task, error)
    raise_if_ours(task, reason if isinstance(reason, OSError) else error)
    return brief(error)
