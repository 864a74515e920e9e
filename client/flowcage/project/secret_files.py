"""Recognising a file that plainly holds a secret. Only files that git does not track are judged this way."""

import re
import stat
from contextlib import suppress
from pathlib import Path, PurePosixPath

_DATA = r"(json|ya?ml|toml|ini|cfg|conf|properties|xml|txt|csv)"
_NAMES = re.compile(
    rf""" \.env([.\-_].*)? | .*\.env | \.envrc | \.flaskenv | \.dev\.vars | env\.local
    | local\.settings\.json | settings\.local\.json
    | [._]netrc | \.npmrc | \.pypirc | \.pgpass | \.my\.cnf | \.git-credentials | \.htpasswd | \.s3cfg | \.boto
    | \.vault[-_](token|pass(word)?)(\.txt)? | \.?kubeconfig | .*\.kubeconfig | auth\.json | \.dockercfg
    | id_(rsa|dsa|ecdsa|ed25519)([-_][\w-]*)? | .*\.(pem|key|p8|p12|pfx|ppk|jks|keystore|kdbx|keytab|secrets?)
    | .*\.tfstate(\.backup)? | .*\.tfvars(\.json)?
    | \.?(secrets?|credentials?|passwords?|token|api[-_]?keys?)
    | (.*[.\-_])?(secrets?|credentials?|passwords?|token|api[-_]?keys?)(\.\w+)?\.{_DATA}
    | (client_secret|service[-_]?account).*\.json""",
    re.VERBOSE,
)
_TEMPLATE = re.compile(r"[.\-_](example|sample|template|dist|defaults?|schema)(\.|$)")
_PLACES = re.compile(
    r"/(\.ssh|\.gnupg|\.aws|\.azure|\.kube|\.secrets|\.config/(gcloud|gh))/|/\.docker/config\.json$",
)
_IN_A_SECRETS_FOLDER = re.compile(rf"(^|/)secrets/([^/.]+|[^/]+\.{_DATA})$")
_PRIVATE_KEY = re.compile(rb'(\A\s*|"private_key"\s*:\s*")-----BEGIN [A-Z ]*PRIVATE KEY')
_PUBLIC_PEM = re.compile(rb"-----BEGIN (CERTIFICATE|PUBLIC KEY)")
PASSWORD = re.compile(
    rb"""(?i)(secret|passw|token|credential|(api|access|private).?key)\w{0,40}["']?\s{0,40}[:=]"""
    rb"|://[^/\s:]{0,200}:[^/\s@]{1,200}@"
)
_DATA_FILE = re.compile(rf".*\.{_DATA}", re.IGNORECASE)
_BYTES_EXAMINED = 4096
_LONGEST_READ = 1 << 20


def _is_named_as_secret(folder: Path, path: str) -> bool:
    """Whether a file's name or location marks it as a secret.

    `path` is relative to `folder`, which is absolute and may itself lie in a place such as `~/.aws`.
    """
    # An editor's backup, such as `.env~` or `#.env#`, holds the same secrets.
    name = PurePosixPath(path).name.casefold().strip("~#")
    if _PLACES.search(f"{folder}/{path}".casefold()):
        return True
    return not _TEMPLATE.search(name) and bool(_NAMES.fullmatch(name) or _IN_A_SECRETS_FOLDER.search(path.casefold()))


def is_secret(folder: Path, path: str) -> bool:
    """Whether a file is named like a secret, or holds a private key. This reads the file, and so blocks."""
    if not _is_named_as_secret(folder, path):
        return _PRIVATE_KEY.search(_beginning(folder / path, _BYTES_EXAMINED)) is not None
    # A .pem file may hold only a certificate or a public key, which is no secret.
    pem = _beginning(folder / path, _LONGEST_READ) if path.endswith(".pem") else b""
    return b"PRIVATE KEY" in pem or len(pem) == _LONGEST_READ or not _PUBLIC_PEM.search(pem)


def is_data_with_password(file: Path) -> bool:
    """A wider guess than `is_secret`, for a file that git ignores. This blocks."""
    return bool(_DATA_FILE.fullmatch(file.name) and PASSWORD.search(_beginning(file, _LONGEST_READ)))


def _beginning(file: Path, size: int) -> bytes:
    with suppress(OSError):
        # A link could lead anywhere, and opening a pipe would wait for ever.
        if stat.S_ISREG(file.lstat().st_mode):
            with file.open("rb") as opened:
                return opened.read(size)
    return b""
