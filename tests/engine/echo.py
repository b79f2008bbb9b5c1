import http.server

from tests.support import Site

_CALL = r"""(
login=${http_proxy#http://}; exec 3<>/dev/tcp/127.0.0.1/${http_proxy##*:}
printf 'GET %s HTTP/1.0\r\nAgentenv-Episode: forged\r\nProxy-Authorization: Basic %s\r\n\r\n' \
    URL "$(printf %s "${login%@*}" | base64 -w0)" >&3
tail -n1 <&3
)"""


class _Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(",".join(self.headers.get_all("Agentenv-Episode", [])).encode())


class Echo(Site):
    """In a guest, its `call` prints the episode id that it was told."""

    def __init__(self, folder, ip="127.0.0.1"):
        super().__init__(folder, handler=_Handler, ip=ip)
        self.hosts, self.call = [f"{ip}:{self.port}"], _CALL.replace("URL", f"{self.url}/")
