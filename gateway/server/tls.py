"""The listener's certificate, which can be renewed while connections stay open."""

import os
import ssl
from contextlib import suppress
from pathlib import Path

from gateway.config.schema import TlsConfig
from gateway.types.errors import SetupError


class Certificate:
    """Workers keep the last good files in `shared_folder`, for one that starts while the files stand refused."""

    def __init__(self, config: TlsConfig, shared_folder: Path | None = None) -> None:
        self.files = (config.cert_file, config.key_file)
        self._copy = shared_folder / "certificate.pem" if shared_folder else None
        try:
            self.reread()
        except SetupError:
            if not (self._copy and self._copy.exists()):
                raise
            self._current = self._load(self._copy)
        self.context = self._current
        self.context.sni_callback = self._use_current  # called in every handshake, with or without a server name

    def reread(self) -> None:
        self._current = self._load(*self.files)
        if self._copy:
            with suppress(OSError, SetupError):  # the files have changed again, and will be read again
                draft = self._copy.with_suffix(f".{os.getpid()}")
                draft.write_bytes(b"\n".join(Path(path).read_bytes() for path in self.files))
                self._load(draft)
                draft.replace(self._copy)

    def _use_current(self, connection: ssl.SSLObject | ssl.SSLSocket, _name: str | None, _context: object) -> None:
        connection.context = self._current

    def _load(self, certificate: str | Path, key: str | None = None) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(certificate, key, password="")  # or OpenSSL would ask for one on the terminal
        except OSError as error:
            problem = error.strerror
            if isinstance(error, ssl.SSLError):
                problem = "they must be a certificate and its own key, in PEM and with no passphrase"
            raise SetupError(f"server.tls: cannot use {' and '.join(self.files)}: {problem}") from None
        return context
