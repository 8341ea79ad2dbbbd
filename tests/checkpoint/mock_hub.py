"""A Hugging Face hub on loopback, with a CDN on a second port. It counts what it sends, and can misbehave."""

import contextlib
import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

REPO, DRAFT_REPO = "owner/model", "owner/draft"


def etag_of(name, data):
    """As on the real hub, weights have their SHA-256, and small files have git's hash."""
    if name.endswith((".gguf", ".safetensors", ".bin")):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        hub.requests.append(self.path)
        hub.tokens.add((self.server is hub.cdn, self.headers["Authorization"]))
        path, _, signature = self.path.partition("?signature=")
        repo = DRAFT_REPO if DRAFT_REPO in path else REPO
        is_listing = path.startswith(f"/api/models/{repo}")
        revision, _, name = unquote(path).removeprefix(f"/{repo}/resolve/").partition("/")
        if is_listing:
            revision = path.partition("/revision/")[2] or "main"
        commit = hub.commit if revision == "main" else hub.branches.get(revision, revision)
        files = hub.draft_files if repo == DRAFT_REPO else hub.files_at.get(commit, hub.files)
        if failure := hub.failures.get("listing" if is_listing else name):
            status, code = failure
            self.reply(status, b"", {"X-Error-Code": code})
        elif len(commit) != 40:
            self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif hub.passing_failures and self.headers["Range"]:
            self.reply(hub.passing_failures.pop(), b"", {})
        elif is_listing:
            listing = {"id": repo, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
            self.reply(200, json.dumps(listing).encode(), {})
        elif name not in files:
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif signature in hub.expired_signatures:
            self.reply(403, b"", {})
        elif hub.redirects and self.server is hub:
            hub.num_signatures += 1
            location = f"{hub.cdn.url}/{repo}/resolve/{commit}/{quote(name)}?signature={hub.num_signatures}"
            linked = {"X-Linked-Etag": etag_of(name, files[name]), "X-Linked-Size": len(files[name])}
            self.reply(302, b"", {"Location": location, "X-Repo-Commit": commit, **linked})
        else:
            self.send_file(name, files[name], commit)

    do_HEAD = do_GET

    def send_file(self, name, data, commit):
        hub = self.server.hub
        headers = {"X-Repo-Commit": hub.stated_commit or commit}
        if self.command == "HEAD":
            self.reply(200, data, headers | {"ETag": hub.etags.get(name) or etag_of(name, data)})
        elif hub.serves_ranges and (wanted := self.headers["Range"]):
            start, last = map(int, wanted.removeprefix("bytes=").split("-"))
            part = data[start : last + 1]
            hub.ranged_nbytes += len(part)
            headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
            self.reply(206, part, headers)
        else:
            hub.downloads.append(name)
            hub.commit = hub.next_commit
            self.reply(200, data, headers)

    def reply(self, status, body, headers):
        hub = self.server.hub
        self.send_response(status)
        if hub.states_sizes or self.command == "HEAD":
            self.send_header("Content-Length", len(body))
        for key, value in headers.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            is_cut = bool(hub.cuts) and len(body) > hub.min_cut_nbytes
            body = body[: hub.cuts.pop(0) if is_cut else None]
            hub.sent_nbytes += len(body)
            with contextlib.suppress(ConnectionError):  # A client may need only the start.
                self.wfile.write(body)
            if is_cut:
                hub.may_hang_up.wait()

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, hub):
        super().__init__(("127.0.0.1", 0), Handler)
        self.hub = hub
        self.url = f"http://127.0.0.1:{self.server_port}"


class MockHub(Server):
    def __init__(self, files):
        super().__init__(self)
        self.cdn = Server(self)
        self.files = files
        self.draft_files = {}  # those of DRAFT_REPO
        self.branches = {}  # to their commits
        self.files_at = {}  # by commit, where they differ from `files`
        self.commit = self.next_commit = "a" * 40

        self.failures = {}  # a file's name, or "listing", to a status and an error code
        self.passing_failures = []  # the statuses of the next range requests
        self.etags = {}  # by name, in place of the true ones
        self.stated_commit = None  # for every file, in place of the true one
        self.serves_ranges = self.states_sizes = True
        self.redirects = False  # to the CDN
        self.expired_signatures = set()
        self.cuts = []  # how many bytes of each of the next large responses are sent
        self.min_cut_nbytes = 1 << 20
        self.may_hang_up = threading.Event()  # While it is clear, a cut response stalls.
        self.may_hang_up.set()

        self.requests, self.downloads = [], []
        self.tokens = set()  # of whether the CDN got the request, and its Authorization header
        self.ranged_nbytes = self.sent_nbytes = self.num_signatures = 0

    def __enter__(self):
        for server in (self, self.cdn):
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *_):
        self.may_hang_up.set()
        for server in (self, self.cdn):
            server.shutdown()
            server.server_close()

    def push(self, changes):
        """Make a new commit on main. A file whose data is None is deleted."""
        self.files_at[self.commit] = self.files
        self.files = {name: data for name, data in (self.files | changes).items() if data is not None}
        self.commit = self.next_commit = hashlib.sha1(self.commit.encode()).hexdigest()

    def environment(self, cache):
        """Return the environment of a process that uses this hub, and this folder as its cache."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        folders = {"HF_HOME": str(cache.parent / "home"), "HF_HUB_CACHE": str(cache)}
        hub = {"HF_ENDPOINT": self.url, "no_proxy": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        return inherited | folders | hub
