"""Images that hold flowcage or PostgreSQL, made without a registry."""

import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

import flowcage
from tests.support.containers import real_daemon
from tests.support.processes import ROOT

PYTHON = Path(sys.executable).resolve()
POSTGRES_IMAGE, WORKER_IMAGE = "flowcage-test-postgres:1", "flowcage-test-worker:1"
_START_POSTGRES = """set -e
export PGDATA=/var/lib/postgresql/data
as_postgres="setpriv --reuid 999 --regid 999 --clear-groups"
if [ ! -e $PGDATA/PG_VERSION ]; then
  install -d -o 999 -g 999 $PGDATA
  echo "$POSTGRES_PASSWORD" >/password
  $as_postgres initdb --no-sync --encoding UTF8 --username "$POSTGRES_USER" --pwfile /password
  echo "CREATE DATABASE $POSTGRES_USER" | $as_postgres postgres --single postgres
  echo "host all all all scram-sha-256" >$PGDATA/pg_hba.conf
fi
exec $as_postgres postgres -h '*' -k ''
"""
_UNUSED = re.compile(r"/(site-packages|test|idlelib|ensurepip|config-[^/]*)/|\.opt-\d\.pyc$")


def _dependencies(name, extras, found):
    for requirement in map(Requirement, metadata.requires(name) or ()):
        marker = requirement.marker
        wanted = not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras))
        if wanted and (requirement.name not in found or requirement.extras):
            found.add(requirement.name)
            _dependencies(requirement.name, requirement.extras, found)
    return found


def _import(api, name, files, programs, changes):
    """`files` gives the source of each path in the image. The libraries that they and `programs` need are added."""
    files = {place: path for place, path in files.items() if path.is_file()} | {path: path for path in programs}
    binaries = [*programs, *(path for path in files.values() if path.suffix == ".so")]
    listing = subprocess.run(["ldd", *binaries], capture_output=True, text=True, check=False).stdout
    needed = {Path(os.path.normpath(path)) for path in re.findall(r"(/\S+) \(0x", listing)}
    files |= {path: path for path in needed - {*files.values()}}
    with tempfile.NamedTemporaryFile() as rootfs:
        with tarfile.open(fileobj=rootfs, mode="w", dereference=True) as archive:
            for place, path in files.items():
                archive.add(path, place)
        rootfs.flush()
        api.import_image_from_file(rootfs.name, *name.split(":"), changes=changes)


def import_host_image(api, name, extras=()):
    """This machine's Python and flowcage, which is quick."""
    library, package = Path(sysconfig.get_path("stdlib")), Path(flowcage.__file__).parent
    files = {path: path for path in library.rglob("*") if not _UNUSED.search(f"/{path.relative_to(library)}")}
    files |= {Path("/app/flowcage", path.relative_to(package)): path for path in package.rglob("*")}
    for each in _dependencies("flowcage", extras, set()):
        # Programs lie outside site-packages. The host needs none of them, not even Deno.
        files |= {Path("/app", file): Path(file.locate()) for file in metadata.files(each) if ".." not in file.parts}
    _import(api, name, files, [PYTHON, Path("/bin/sh")], ["ENV PYTHONPATH=/app"])


@functools.cache
def postgres_image():
    """This machine's PostgreSQL, in place of the official image. It takes the same two variables."""
    home = max(Path("/usr/lib/postgresql").iterdir(), key=lambda path: float(path.name))
    shared = [Path("/usr/share/postgresql", home.name), Path("/usr/share/zoneinfo")]
    files = {path: path for folder in shared for path in folder.rglob("*")}
    files |= {home / "lib" / name: home / "lib" / name for name in ("plpgsql.so", "dict_snowball.so")}
    programs = [*(home / "bin" / name for name in ("postgres", "initdb", "pg_isready")), Path("/bin/sh")]
    programs += [Path(shutil.which(name)) for name in ("install", "setpriv")]
    with tempfile.TemporaryDirectory() as own, real_daemon() as api:
        for place, text in {"/etc/passwd": "postgres:x:999:999::/:/bin/sh\n", "/start": _START_POSTGRES}.items():
            files[Path(place)] = Path(own, Path(place).name)
            files[Path(place)].write_text(text)
        if not api.images(POSTGRES_IMAGE):
            changes = [f"ENV PATH={home}/bin:/usr/bin:/bin", 'CMD ["/bin/sh", "/start"]']
            _import(api, POSTGRES_IMAGE, files, programs, changes)
    return POSTGRES_IMAGE


@functools.cache
def worker_image():
    """deploy/Dockerfile itself, on a base of Debian's Python that also holds the wheels to install."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = re.search(r"/src\[(.*)]", (ROOT / "deploy/Dockerfile").read_text())[1].split(",")
    wanted = [*project["build-system"]["requires"], *project["project"]["dependencies"]]
    wanted += [each for extra in extras for each in project["project"]["optional-dependencies"][extra]]
    packages = "--include=bash,dash,coreutils,libc-bin,libstdc++6,git,python3-venv"
    base = f"flowcage-test-python:{hashlib.sha256(f'{packages}{wanted}'.encode()).hexdigest()[:12]}"
    with real_daemon() as api, tempfile.TemporaryDirectory() as folder:
        if not api.images(base):
            download = [
                "download",
                "--quiet",
                "--only-binary=:all:",
                "--python-version=3.11",
                f"--dest={folder}/wheels",
            ]
            subprocess.run([sys.executable, "-m", "pip", *download, *wanted], check=True)
            debian = ["mmdebstrap", "--quiet", "--variant=extract", packages, "bookworm", f"{folder}/root.tar"]
            subprocess.run(debian, check=True)
            with tarfile.open(f"{folder}/root.tar", "a") as archive:
                archive.add(f"{folder}/wheels", "wheels")
            changes = ["ENV PATH=/usr/bin:/bin PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels"]
            api.import_image_from_file(f"{folder}/root.tar", *base.split(":"), changes=changes)
        options = {"dockerfile": "deploy/Dockerfile", "buildargs": {"BASE": base}, "network_mode": "none"}
        said = list(api.build(str(ROOT), tag=WORKER_IMAGE, forcerm=True, timeout=1800, decode=True, **options))
        assert "error" not in said[-1], said[-20:]
    return WORKER_IMAGE
