"""Checking a camera's TLS certificate. FFmpeg does it, but only when asked, and does not say what it found.

On Windows, FFmpeg leaves the check to Schannel, which trusts Windows' own store and reads no file of certificates.
"""

import socket
import ssl
import sys
from contextlib import suppress

from raincap.errors import import_extra
from raincap.video.urls import host_and_path

_PORTS = {"https": 443, "rtsps": 322}


def tls_options(*, verify: bool) -> dict[str, str]:
    """They are for every URL, since a plain one may redirect."""
    return {"tls_verify": "1", "ca_file": _trusted()} if verify else {"tls_verify": "0"}


def certificate_fault(url: str, timeout: float) -> str | None:
    """Why the certificate at `url` is not trusted, if it is not. This only shakes hands, and sends no password."""
    scheme = url.partition("://")[0]
    if scheme not in _PORTS:
        return None
    place, context = host_and_path(url), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if sys.platform == "win32":
        remedy = "Add it to Windows' trusted roots with `certutil -user -addstore Root FILE` (not SSL_CERT_FILE)"
        for certificate, _, _ in ssl.enum_certificates("ROOT"):
            with suppress(ssl.SSLError):  # The store holds some that OpenSSL cannot parse.
                context.load_verify_locations(cadata=certificate)
    else:
        remedy = "Set SSL_CERT_FILE to a certificate that you trust"
        try:
            context.load_verify_locations(_trusted())
        except OSError:
            return f"{_trusted()} holds no certificate in PEM format"
    try:
        with socket.create_connection((place.hostname, place.port or _PORTS[scheme]), timeout) as connection:
            context.wrap_socket(connection, server_hostname=place.hostname).close()
    except ssl.SSLCertVerificationError as error:
        return f"its certificate is not trusted ({error.verify_message.rstrip('.')}). {remedy}, or pass --insecure"
    except (OSError, UnicodeError):
        pass  # FFmpeg's own message will do.
    return None


def _trusted() -> str:
    """SSL_CERT_FILE, or the system's list. PyAV's FFmpeg would look only where the system that built it kept one."""
    return ssl.get_default_verify_paths().cafile or import_extra("certifi", "video", "Watching a stream").where()
