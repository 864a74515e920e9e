"""An image that holds this machine's Python and flowcage, made without a registry."""

import re
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

import flowcage

PYTHON = Path(sys.executable).resolve()
_UNUSED = re.compile(r"/(site-packages|test|idlelib|ensurepip|config-[^/]*)/|\.opt-\d\.pyc$")


def _dependencies(name, found):
    for requirement in map(Requirement, metadata.requires(name) or ()):
        if requirement.name not in found and (not requirement.marker or requirement.marker.evaluate({"extra": ""})):
            found.add(requirement.name)
            _dependencies(requirement.name, found)
    return found


def _files():
    """Each path in the image, and where it comes from."""
    library, package = Path(sysconfig.get_path("stdlib")), Path(flowcage.__file__).parent
    files = {path: path for path in library.rglob("*") if not _UNUSED.search(f"/{path.relative_to(library)}")}
    files[PYTHON] = PYTHON
    files |= {Path("/app/flowcage", path.relative_to(package)): path for path in package.rglob("*.py")}
    for name in _dependencies("flowcage", set()):
        # Programs lie outside site-packages. The host needs none of them, not even Deno.
        files |= {Path("/app", file): Path(file.locate()) for file in metadata.files(name) if ".." not in file.parts}
    files = {name: path for name, path in files.items() if path.is_file()}
    binaries = [PYTHON, *(path for path in files.values() if path.suffix == ".so")]
    listing = subprocess.run(["ldd", *binaries], capture_output=True, text=True, check=False).stdout
    return files | {Path(path): Path(path) for path in re.findall(r"(/\S+) \(0x", listing)}


def import_host_image(api, repository):
    with tempfile.NamedTemporaryFile() as rootfs:
        with tarfile.open(fileobj=rootfs, mode="w", dereference=True) as archive:
            for name, path in _files().items():
                archive.add(path, name)
        rootfs.flush()
        api.import_image_from_file(rootfs.name, repository, changes=["ENV PYTHONPATH=/app"])
