"""Carries httpx's requests over Python's own HTTP client, which like a browser puts up with a camera's bad headers."""

import ssl
from collections.abc import Iterator
from http.client import HTTPResponse
from urllib.request import HTTPHandler, HTTPSHandler, OpenerDirector, ProxyHandler, Request, UnknownHandler

import httpx2


class Transport(httpx2.BaseTransport):
    def __init__(self, context: ssl.SSLContext, timeout: float) -> None:
        self._opener, self._timeout = OpenerDirector(), timeout  # The usual opener would read files too.
        for handler in (ProxyHandler(), HTTPHandler(), HTTPSHandler(context=context), UnknownHandler()):
            self._opener.add_handler(handler)

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        answer = self._opener.open(Request(str(request.url), headers=dict(request.headers)), timeout=self._timeout)
        headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in answer.getheaders()]
        return httpx2.Response(answer.status, headers=headers, stream=_Chunks(answer))


class _Chunks(httpx2.SyncByteStream):
    def __init__(self, answer: HTTPResponse) -> None:
        self._answer = answer

    def __iter__(self) -> Iterator[bytes]:
        return iter(lambda: self._answer.read1(65536), b"")

    def close(self) -> None:
        self._answer.close()
