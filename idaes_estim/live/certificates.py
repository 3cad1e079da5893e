"""Making the client's certificate, and securing a connection with it."""

import os
import socket
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote

from asyncua import Client, ua
from asyncua.crypto import cert_gen, security_policies
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.x509.oid import ExtendedKeyUsageOID

from idaes_estim.errors import EstimationError
from idaes_estim.live.settings import Connection, SettingsError

_DER = serialization.Encoding.DER


def make_certificate(certificate: Path, private_key: Path, days: int) -> x509.Certificate:
    """Write a self-signed certificate, and a key that only its owner can read. Neither replaces a file."""
    for path in (certificate, private_key):
        if path.exists():
            raise EstimationError(
                f"{path} exists, and a server may trust it. Move it away, or choose a name."
            )
    host, key = socket.gethostname().encode("idna").decode(), cert_gen.generate_private_key()
    names = [x509.UniformResourceIdentifier(f"urn:{quote(host)}:idaes-estim"), x509.DNSName(host)]
    uses = [ExtendedKeyUsageOID.CLIENT_AUTH, ExtendedKeyUsageOID.SERVER_AUTH]
    made = cert_gen.generate_self_signed_app_certificate(
        key, f"idaes-estim@{host}"[:64], {"organizationName": "idaes-estim"}, names, uses, days
    )
    files = (
        (private_key, cert_gen.dump_private_key_as_pem(key), 0o600),
        (certificate, made.public_bytes(_DER), 0o644),
    )
    for path, content, mode in files:
        try:
            with open(path, "xb", opener=lambda name, flags, mode=mode: os.open(name, flags, mode)) as stream:  # type: ignore[misc]
                stream.write(content)
        except OSError as error:
            raise EstimationError(f"{path} cannot be written: {error.strerror or error}.") from None
    return made


def thumbprint(certificate: x509.Certificate) -> str:
    """As servers show it in their lists of certificates."""
    return certificate.fingerprint(hashes.SHA1()).hex().upper()


class Credentials:
    """A connection's three files, read and checked once. Each may be PEM or DER."""

    def __init__(self, connection: Connection) -> None:
        assert connection.certificate and connection.private_key and connection.server_certificate
        self._connection = connection
        self.own = self._certificate(connection.certificate)
        self.server = self._certificate(connection.server_certificate)
        content = self._content(connection.private_key)
        load = serialization.load_pem_private_key if _is_pem(content) else serialization.load_der_private_key
        try:
            key = load(content, None)
        except (ValueError, TypeError):
            raise self._error(connection.private_key, "is not a private key without a password") from None
        if key.public_key() != self.own.public_key():
            raise self._error(connection.private_key, f"is not the key of {connection.certificate}")
        self._key = key.private_bytes(_DER, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())

    async def secure(self, client: Client) -> None:
        """Only the holder of the pinned certificate's key can then open the channel."""
        for extension in self.own.extensions:
            if isinstance(extension.value, x509.SubjectAlternativeName):
                for uri in extension.value.get_values_for_type(x509.UniformResourceIdentifier):
                    client.application_uri = uri
        await client.set_security(
            getattr(security_policies, f"SecurityPolicy{self._connection.policy}"),
            self.own.public_bytes(_DER),
            self._key,
            server_certificate=self.server.public_bytes(_DER),
            mode=ua.MessageSecurityMode.SignAndEncrypt,
        )

    def _certificate(self, path: Path) -> x509.Certificate:
        content = self._content(path)
        try:
            found = (x509.load_pem_x509_certificate if _is_pem(content) else x509.load_der_x509_certificate)(
                content
            )
        except ValueError:
            raise self._error(path, "is not a certificate") from None
        if found.not_valid_after_utc < datetime.now(UTC):
            raise self._error(path, f"expired on {found.not_valid_after_utc:%Y-%m-%d}")
        return found

    def _content(self, path: Path) -> bytes:
        try:
            return path.read_bytes()
        except OSError as error:
            raise self._error(path, f"cannot be read: {error.strerror or error}") from None

    def _error(self, path: Path, problem: str) -> SettingsError:
        return SettingsError(f"{self._connection.where}: in [opcua], {path} {problem}.")


def _is_pem(content: bytes) -> bool:
    return b"-----BEGIN" in content
