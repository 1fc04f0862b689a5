"""The server's certificate and key."""

import ssl
from pathlib import Path

from ...errors import ConfigError


def load_certificate(
    certfile: Path | None, keyfile: Path | None, password: str | None
) -> ssl.SSLContext | None:
    """None for a server without TLS. The key may be in the certificate's file."""
    if certfile is None:
        if keyfile or password:
            raise ConfigError("--ssl-keyfile and --ssl-keyfile-password need --ssl-certfile")
        return None
    for flag, path in (("--ssl-certfile", certfile), ("--ssl-keyfile", keyfile or certfile)):
        try:
            path.open("rb").close()
        except OSError as error:
            raise ConfigError(f"{flag}: cannot open {path}: {error.strerror}") from None
    is_encrypted = False

    def given_password() -> str:  # Without it, OpenSSL would wait for one to be typed.
        nonlocal is_encrypted
        is_encrypted = True
        return password or ""

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certfile, keyfile, given_password)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            problem = f"the key in {keyfile or certfile} is not that of the certificate"
        elif is_encrypted:
            fault = "is wrong" if password else "is needed"
            problem = f"the key in {keyfile or certfile} is encrypted, and its password {fault}"
            problem += " (--ssl-keyfile-password)"
        else:
            problem = (
                "--ssl-certfile must hold a certificate, and it or --ssl-keyfile a key, as PEM"
            )
            problem += f" ({error.reason})" if error.reason else ""
        raise ConfigError(f"cannot use {certfile}: {problem}") from None
    return context
