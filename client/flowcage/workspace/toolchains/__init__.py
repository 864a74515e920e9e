"""What a bubblewrap workspace shows of this machine, so that a project's tests run as in the user's terminal.

The user's variables and home folder may name a toolchain. A repository may have been cloned from anywhere, so its files
only select among toolchains that were found without it. No program but git is run to find out.
"""

from flowcage.workspace.toolchains.advice import advice_for
from flowcage.workspace.toolchains.credentials import is_left_out, is_private_setting
from flowcage.workspace.toolchains.find import find_toolchains
from flowcage.workspace.toolchains.host import SYSTEM, Toolchains

__all__ = ["SYSTEM", "Toolchains", "advice_for", "find_toolchains", "is_left_out", "is_private_setting"]
