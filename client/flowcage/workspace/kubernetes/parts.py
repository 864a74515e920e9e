"""Where a disk's parts are on its claim, and the commands that make, measure and delete them.

The commands run as the workspace's user, in the one container that mounts the whole claim. All is kept in a folder
named after the disk, so a volume that is used again shows nothing of an earlier run.
"""

from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from flowcage.workspace.layout import Mount

CLAIM_ROOT = "/flowcage/claim"
LOG = "termination-log"

# A new volume's root passes on its setgid bit. The mode of `closed` keeps out its owner, and nobody else.
# A command may have put a link where a folder was, and the node must not follow that.
_MAKE = f"""set -e; umask 022
for name in chmod du mkdir rm stat; do command -v $name >/dev/null || {{ echo "no $name" >&2; exit 127; }}; done
[ -d "$0" ] || {{ mkdir "$0"; chmod g-s "$0"; }}
cd "$0"
[ -d parts ] || {{ mkdir -p closed; : >closed/{LOG}; chmod 055 closed; mkdir parts; }}
cd parts
for path; do
  if [ -L "$path" ] || {{ [ -e "$path" ] && [ ! -d "$path" ]; }}; then rm -f "$path"; fi
  [ -d "$path" ] || mkdir "$path"
done"""
# Some tools, such as Go, make their folders read-only.
_DELETE = 'cd "$0/parts" && { rm -rf "$@" 2>/dev/null || { chmod -R u+rwx "$@" 2>/dev/null; rm -rf "$@"; }; }'
_MEASURE = 'cd "$0" && LC_ALL=C du -skc parts 2>&1'
_ANSWER_FREE_SPACE = "while read -r _; do stat -f -c '%a %S' \"$0\"; done"


def sub_path(disk: str, part: str) -> str:
    return f"{disk}/parts/{part}"


def closed_sub_path(disk: str) -> str:
    """A folder that the workspace's user cannot enter. It holds an empty file named `LOG`."""
    return f"{disk}/closed"


def make(disk: str, mounts: Sequence[Mount]) -> list[str]:
    """Make what is missing of a view's parts, and of the mount points in them, which would otherwise be root's."""
    return _command(_MAKE, disk, *dict.fromkeys(_folders(mounts)))


def _folders(mounts: Sequence[Mount]) -> Iterator[str]:
    for at, mount in enumerate(mounts):
        yield mount.part
        path = PurePosixPath(mount.path)
        if outer := next((each for each in reversed(mounts[:at]) if path.is_relative_to(each.path)), None):
            steps = path.relative_to(outer.path).parts
            yield from ("/".join((outer.part, *steps[: depth + 1])) for depth in range(len(steps)))


def delete(disk: str, parts: Sequence[str]) -> list[str]:
    return _command(_DELETE, disk, *parts)


def measure(disk: str) -> list[str]:
    """Print what `counted_bytes` reads."""
    return _command(_MEASURE, disk)


def answer_free_space(disk: str) -> list[str]:
    """Answer each line of input with the number of free blocks, and their size."""
    return _command(_ANSWER_FREE_SPACE, disk)


def _command(script: str, disk: str, *arguments: str) -> list[str]:
    return ["/bin/sh", "-c", script, f"{CLAIM_ROOT}/{disk}", *arguments]
