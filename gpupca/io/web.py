"""HTTP, where a folder is a page of links."""

import email.utils
import gzip
import re
import shutil
import string
import time
from html.parser import HTMLParser
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, unquote, urljoin, urlsplit

from gpupca.base.extras import aiohttp, fsspec
from gpupca.io.remote import PASSWORD, Remote

SILENCE = 120  # seconds without a byte. A download may take any time in all.
DEEPEST = 16  # folders within folders, beyond which they must be a loop of links
_PAGING = re.compile(
    r"(?i)(page|marker|offset|cursor|token|after|start)=|(^|&)p=|=([2-9]|\d\d+)(&|$)"
)
_NEXT = re.compile(r"(?i)<a\b[^>]*>\s*((next|older)\b[^</.]{0,16}|more[\s.…]*)</a>")


class Web(Remote):
    PIECES = re.compile(rf"({PASSWORD}|[^/?#]*@)?(.*?)((?i:[?#]|;jsessionid=).*)?", re.DOTALL)

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self.name, self.parts = unquote(self.name), tuple(map(unquote, self.parts))

    def glob(self, pattern: str) -> list[Self]:
        wanted = re.compile(fsspec.utils.glob_translate(pattern))
        last = len(self.parts) + (DEEPEST if "**" in pattern else pattern.count("/"))
        folders, files = [self], {}
        for folder in folders:
            for link in folder._links():  # noqa: SLF001
                if not (str(link).endswith("/") or (not link.suffix and link.is_dir())):
                    files["/".join(link.parts[len(self.parts) :])] = link
                elif len(link.parts) <= last:
                    folders.append(link)
                elif "**" in pattern:
                    raise self._no_listing("has folders without end")
        return [file for name, file in files.items() if wanted.match(name)]

    def check_writable(self) -> None:
        raise PermissionError(f"cannot write {self}: HTTP is only read")

    def reason(self, error: BaseException) -> str:
        """Never the library's words, since a redirect may have led to a signed URL."""
        status = getattr(error, "status", None)
        kind = "its gzip was cut short" if isinstance(error, EOFError) else type(error).__name__
        return f"HTTP {status}" if status else kind

    def _links(self) -> list[Self]:
        """To what lies within this folder, each once."""
        anchors: list[dict[str, str | None]] = []
        parser, base, depth = HTMLParser(), f"{self}".rstrip("/") + "/", len(self.parts)
        vars(parser)["handle_starttag"] = lambda _, attributes: anchors.append(dict(attributes))
        store, key = (self / "")._store  # noqa: SLF001
        parser.feed(page := self._tried(lambda: store.cat_file(key)).decode(errors="replace"))
        if _NEXT.search(page):
            raise self._no_listing("has several pages")
        within: dict[tuple[str, ...], Self] = {}
        elsewhere = set()
        for anchor in anchors:
            to = urlsplit(urljoin(base, anchor.get("href") or ""))
            query = f"?{to.query}" if to.query else self._query
            link = type(self)(f"{self._scheme}://{self._user}{to.netloc}{to.path}{query}")
            if anchor.get("rel") == "next" or (
                link.parts == self.parts and _PAGING.search(to.query)
            ):
                raise self._no_listing("has several pages")
            if link.parts[:depth] != self.parts:
                elsewhere.add(link.suffix)
            elif link.parts[depth:] and not link.name.startswith("."):
                within.setdefault(link.parts, link)
        if elsewhere & {link.suffix for link in within.values()} - {"", ".html", ".css", ".png"}:
            raise self._no_listing("links to like files elsewhere too")
        return list(within.values())

    def _no_listing(self, problem: str) -> ValueError:
        return ValueError(f"the listing of {self} {problem}; pass the URLs of its files")

    def _connect(self) -> Any:
        """Escapes are left as they are, since a signature covers them."""
        user = self._user and quote(unquote(self._user[:-1]), ":") + "@"
        key = f"{self._scheme}://{user}{quote(self._place + self._query, string.punctuation)}"
        return fsspec.filesystem(self._scheme, encoded=True, get_client=_client), key

    def _get(self, to: Path, **options: Any) -> None:
        """aiohttp would unpack gzip without seeing that it was cut short."""

        async def note(reply: Any) -> None:
            encodings.add(reply.headers.get("Content-Encoding", "").lower())

        encodings: set[str] = set()
        super()._get(to, auto_decompress=False, raise_for_status=note)
        if "gzip" in encodings:
            with gzip.open(packed := to.replace(f"{to}.packed")) as rows, to.open("wb") as file:
                shutil.copyfileobj(rows, file)
            packed.unlink()
        elif encodings - {"", "identity"}:
            super()._get(to)

    def _look_up(self) -> dict[str, Any]:
        info = super()._look_up()
        is_named = self.suffix and not urlsplit(info.get("url", "")).path.endswith("/")
        is_page = info.get("mimetype") == "text/html" and not is_named
        return info | {"type": "directory" if is_page else "file"}

    def _fault(self, error: BaseException) -> tuple[BaseException, float]:
        if isinstance(error, FileNotFoundError):  # fsspec's word for any failed look-up
            error = (
                error if getattr(error.__cause__, "status", 0) == 404 else error.__cause__ or error
            )
        after = (getattr(error, "headers", None) or {}).get("Retry-After", "").strip()
        if date := email.utils.parsedate_tz(after):
            return error, max(0, email.utils.mktime_tz(date) - time.time())
        return error, int(after) if after.isdecimal() else 0


async def _client(**given: Any) -> Any:
    async def check(reply: Any) -> None:
        if reply.status == 200 and "Range" in reply.request_info.headers:
            reply.close()  # or the whole file would be read into memory
            raise NotImplementedError

    own = {
        "timeout": aiohttp.ClientTimeout(None, sock_connect=SILENCE, sock_read=SILENCE),
        "headers": {"Accept-Encoding": "identity"},  # so that sizes and ranges are the file's own
        "requote_redirect_url": False,
        "raise_for_status": check,
    }
    return aiohttp.ClientSession(**own | given)
