"""The real DeepSeek Harness (dsh), in a virtual environment of its own and pointed at a model on loopback."""

import fcntl
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

VERSION = "0.2.1rc2"
# These would talk to hosts other than the scripted model.
_OFFLINE = ("session-telemetry-otel", "session-log-deepseek", "plugin-package-inventory-deepseek", "tool-web")


def install():
    """The `bin` folder of the environment, which takes about 320 MB under the user's cache folder."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "flowcage"
    cache.mkdir(parents=True, exist_ok=True)
    venv = cache / f"dsh-{VERSION}"
    with (cache / "dsh.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (venv / "complete").exists():
            subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
            subprocess.run([venv / "bin/pip", "install", "--quiet", f"deepseek-harness-sdk=={VERSION}"], check=True)
            (venv / "complete").touch()
    return venv / "bin"


@dataclass
class Dsh:
    programs: Path
    """Holds `dsh`, and a `python` that can import its SDK."""
    home: Path

    def environment(self, **extra):
        """All that dsh may see: none of the caller's keys or settings."""
        return {
            "PATH": os.defpath,
            "HOME": str(self.home),
            "DSH_HOME": str(self.home / "dsh"),
            "DSH_TELEMETRY_DISABLED": "1",
            "MOCK_KEY": "dummy",
            **extra,
        }

    def patch_file(self, model_url, *entries):
        """Settings that offer the models `m` and `m2` of the provider `local` at `model_url`, then `entries`."""
        models = [{"id": name, "contextWindow": 128_000} for name in ("m", "m2")]
        local = {"api": "openai-completions", "baseURL": model_url, "apiKeyEnv": "MOCK_KEY", "models": models}
        patch = [{"id": "llm-pi-ai", "config": {"providers": {"local": local}}}]
        patch += [{"id": "agent-default-model", "config": {"provider": "local", "model": "m"}}]
        patch += [{"id": name, "disabled": True} for name in _OFFLINE]
        path = self.home / "patch.yaml"
        path.write_text(json.dumps([*patch, *entries]))
        return path

    def acp_command(self, model_url, **variables):
        patch = self.patch_file(model_url, {"id": "acp", "config": {"provider": "local", "model": "m"}})
        settings = [f"{name}={value}" for name, value in self.environment(**variables).items()]
        return ["env", "-i", *settings, str(self.programs / "dsh"), "--profile", "acp", "--patch", str(patch)]
