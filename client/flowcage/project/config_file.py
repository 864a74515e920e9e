"""Where the user's flowcage.toml is. A command can look for it here without loading `config/`."""

from pathlib import Path

import platformdirs

FILE_NAME = "flowcage.toml"


def user_file() -> Path:
    return platformdirs.user_config_path("flowcage") / FILE_NAME
