"""OPC UA application certificates."""

import os
import socket
from pathlib import Path
from typing import Any

from asyncua.crypto import cert_gen, security_policies
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import ExtendedKeyUsageOID

VALID_DAYS = 3650  # There is no automatic renewal, as the server would have to trust the new certificate.
SECURITY_POLICIES: dict[str, Any] = {
    "basic256sha256": security_policies.SecurityPolicyBasic256Sha256,
    "aes128sha256rsaoaep": security_policies.SecurityPolicyAes128Sha256RsaOaep,
    "aes256sha256rsapss": security_policies.SecurityPolicyAes256Sha256RsaPss,
}


def ensure_certificate(directory: Path, role: str) -> tuple[Path, Path]:
    """Return the paths of the certificate and key for `role`, generating them on first use."""
    certificate, key_file = directory / f"{role}.der", directory / f"{role}.key.pem"
    if not certificate.exists():
        directory.mkdir(parents=True, exist_ok=True)
        host, key = socket.gethostname(), cert_gen.generate_private_key()
        uri = f"urn:{host}:bumpless:{role}"
        names = [x509.UniformResourceIdentifier(uri), x509.DNSName(host)]
        uses = [ExtendedKeyUsageOID.CLIENT_AUTH, ExtendedKeyUsageOID.SERVER_AUTH]
        signed = cert_gen.generate_self_signed_app_certificate(
            key, f"Bumpless {role}", {}, names, uses, VALID_DAYS
        )
        with open(key_file, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(cert_gen.dump_private_key_as_pem(key))
        certificate.write_bytes(signed.public_bytes(Encoding.DER))
    return certificate, key_file


def get_application_uri(certificate: x509.Certificate) -> str:
    """Servers refuse a client whose application URI differs from the one in its certificate."""
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    return names.get_values_for_type(x509.UniformResourceIdentifier)[0]
