"""Which certificates of cameras are trusted, and what to tell the owner of one that is not."""

import socket
import ssl
import sys
from contextlib import suppress
from urllib.parse import urlsplit

from raincap.errors import import_extra

_RTSPS_PORT = 322


def trusted_file() -> str:
    """SSL_CERT_FILE, or the system's list. PyAV's FFmpeg would look only where the system that built it kept one."""
    return ssl.get_default_verify_paths().cafile or import_extra("certifi", "video", "Watching a stream").where()


def tls_context() -> ssl.SSLContext:
    """It trusts what FFmpeg does, which on Windows is the system's store and no file."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if sys.platform == "win32":
        for certificate, _, _ in ssl.enum_certificates("ROOT"):
            with suppress(ssl.SSLError):  # The store holds some that OpenSSL cannot parse.
                context.load_verify_locations(cadata=certificate)
    else:
        with suppress(OSError):  # Then it trusts nothing, and `explain` says why.
            context.load_verify_locations(trusted_file())
    return context


def explain(error: ssl.SSLCertVerificationError) -> str:
    if sys.platform == "win32":
        remedy = "Add it to Windows' trusted roots with `certutil -user -addstore Root FILE` (not SSL_CERT_FILE)"
    elif not tls_context().cert_store_stats()["x509"]:
        return f"{trusted_file()} holds no certificate in PEM format"
    else:
        remedy = "Set SSL_CERT_FILE to a certificate that you trust"
    return f"its certificate is not trusted ({error.verify_message.rstrip('.')}). {remedy}, or pass --insecure"


def certificate_fault(url: str, timeout: float) -> str | None:
    """Why the certificate at an rtsps URL is not trusted, which FFmpeg does not say. It sends no password."""
    place = urlsplit(url)
    try:
        with socket.create_connection((place.hostname, place.port or _RTSPS_PORT), timeout) as connection:
            tls_context().wrap_socket(connection, server_hostname=place.hostname).close()
    except ssl.SSLCertVerificationError as error:
        return explain(error)
    except (OSError, UnicodeError):
        pass  # FFmpeg's own message will do.
    return None
