"""A folder served on 127.0.0.1, as HTTP and as the reading half of S3, with delays and faults."""

import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit


@contextmanager
def serving(root, delay=0.0):
    """`cuts` is how many of the next large replies to break off. `on_read` precedes each.

    `answer` is given each request, and may give (status, headers, body) in the place of the file.
    """
    state = SimpleNamespace(sent=0, cuts=0, has_ranges=True, status=None, on_read=lambda: None)
    state.answer = lambda request: None

    class Handler(SimpleHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def __init__(self, *given):
            with suppress(ConnectionError):
                super().__init__(*given, directory=root)

        def log_message(self, *_):
            pass

        def reply(self, status, size, **headers):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": size}).items():
                self.send_header(name.replace("_", "-"), str(value))
            self.end_headers()

        def list_bucket(self, bucket, prefix):
            keys = (
                file.relative_to(bucket) for file in sorted(bucket.rglob("*")) if file.is_file()
            )
            items = "".join(
                f"<Contents><Key>{key}</Key><Size>{(bucket / key).stat().st_size}</Size></Contents>"
                for key in keys
                if str(key).startswith(prefix)
            )
            count = f"<KeyCount>{items.count('<Key>')}</KeyCount>"
            self.reply(200, len(body := f"<ListBucketResult>{count}{items}</ListBucketResult>"))
            self.wfile.write(body.encode())

        def do_GET(self):
            if delay:
                time.sleep(delay)
            if answer := state.answer(self):
                self.reply(answer[0], len(answer[2]), **answer[1])
                return self.wfile.write(answer[2] * (self.command == "GET"))
            path, query = Path(self.translate_path(self.path)), parse_qs(urlsplit(self.path).query)
            if state.status or not path.exists():
                return self.reply(state.status or 404, 0)
            if "list-type" in query:
                return self.list_bucket(path, query.get("prefix", [""])[0])
            if path.is_dir() and "AWS4" in self.headers.get("Authorization", ""):
                return self.reply(404, 0)
            if path.is_dir():
                return getattr(super(), f"do_{self.command}")()
            start, stop = 0, path.stat().st_size
            asked = state.has_ranges and re.match(
                r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")
            )
            extra = {"ETag": f'"{path.stat().st_mtime_ns}"'}
            if asked:
                extra["Content_Range"] = f"{asked[0].replace('=', ' ')}/{stop}"
                start, stop = int(asked[1]), min(int(asked[2]) + 1, stop)
            self.reply(206 if asked else 200, stop - start, **extra)
            if self.command == "HEAD" or stop <= start:
                return None
            if stop - start > 70_000:
                state.on_read()
                if state.cuts:
                    state.cuts, stop, self.close_connection = state.cuts - 1, start + 999, True
            state.sent += stop - start  # before the client can have its reply
            with path.open("rb") as file:
                self.connection.sendfile(file, start, stop - start)
            return None

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        state.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield state
        finally:
            server.shutdown()
