"""A file server on the loopback interface that can be told to misbehave."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer


class FileServer(HTTPServer):
    """Each request uses up one of `faults`: an HTTP status, ("cut", bytes that are sent),
    ("wait", a Retry-After), or ("move", a path).
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.faults, self.requests = {}, [], []
        self.resumes, self.logins = True, []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append((self.path, self.headers["Range"]))
        server.logins.append(self.headers["Authorization"])
        fault = server.faults.pop(0) if server.faults else None
        if self.path not in server.files or isinstance(fault, int):
            return self.send_error(fault or 404)
        if fault and fault[0] in ("wait", "move"):
            self.send_response(429 if fault[0] == "wait" else 302)
            self.send_header("Retry-After" if fault[0] == "wait" else "Location", fault[1])
            return self.end_headers()
        data = server.files[self.path]
        tag = f'"{hashlib.sha256(data).hexdigest()}"'
        start = 0
        if server.resumes and self.headers["Range"] and self.headers["If-Range"] in (None, tag):
            start = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-"))
        if start >= len(data):
            return self.send_error(416)
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(data) - 1}/{len(data)}")
        self.send_header("Content-Length", str(len(data) - start))
        self.send_header("ETag", tag)
        self.end_headers()
        return self.wfile.write(data[start:][: fault[1] if fault else None])

    def log_message(self, *_):
        pass
