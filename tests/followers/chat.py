"""A stand-in for a chat server's incoming webhook, on a loopback port."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "T0SECRET/xyzzy"


class Chat(ThreadingHTTPServer):
    """Answers with `status` and `headers` once `awake` is set. `posts` has the accepted texts."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/hooks/{SECRET}"
        self.status, self.headers, self.posts, self.paths = 200, {}, [], []
        self.awake = threading.Event()
        self.awake.set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02]).start()
        return self

    def __exit__(self, *_exception):
        self.awake.set()
        self.shutdown()
        self.server_close()

    @property
    def text(self):
        return "\n".join(self.posts)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        chat = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert (self.headers["Content-Type"], list(body)) == ("application/json", ["text"])
        chat.paths.append(self.path)
        chat.awake.wait()
        if (status := chat.status) == 200:
            chat.posts.append(body["text"])
        self.send_response(status, f"About {self.path}")
        for name, value in chat.headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_arguments):
        pass
