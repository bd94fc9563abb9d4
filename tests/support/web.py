"""A loopback HTTP server that counts requests and misbehaves on demand."""

import hashlib
import http.server
import threading
import time
from collections import defaultdict


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        site, path = self.server, self.path.partition("?")[0]
        site.requests.append((self.command, self.path, self.headers.get("Range")))
        fault = site.faults[path].pop(0) if site.faults[path] and self.command == "GET" else None
        if self.command == "HEAD" and not site.heads:
            fault = 403
        if isinstance(fault, tuple):
            self.send_response(fault[0])
            self.send_header("Retry-After", fault[1])
            self.end_headers()
            return
        if isinstance(fault, int) or path not in site.files:
            self.send_error(fault or 404)
            return
        content = site.files.get(self.path, site.files[path])
        start = int(self.headers["Range"][6:].partition("-")[0]) if self.headers["Range"] and site.ranges else 0
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        if site.etags:
            self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("Content-Length", str(len(content) - start))
        self.end_headers()
        if self.command == "GET":
            body = content[start:]
            self.wfile.write(body[: len(body) // 2])
            time.sleep(site.delay)
            if fault != "cut":
                self.wfile.write(body[len(body) // 2 :])

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.faults, self.requests = {}, defaultdict(list), []
        self.delay, self.etags, self.ranges, self.heads = 0, True, True, True
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def put(self, path, content):
        self.files[path] = content
        return self.url + path

    @property
    def transfers(self):
        return [request for request in self.requests if request[0] == "GET"]

    def handle_error(self, *_):
        pass  # clients hang up on purpose

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
