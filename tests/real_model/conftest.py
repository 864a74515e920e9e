"""A real llama-server with SmolLM2. What it needs is fetched once, into the user's cache folder."""

import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

CONVERTER_PACKAGES = ["gguf", "huggingface_hub", "ml_dtypes", "safetensors"]


@pytest.fixture(scope="session")
def download_folder():
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "flowcage-tests"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@pytest.fixture(scope="session")
def llama_program(download_folder):
    prefix = download_folder / "llama.cpp"
    program = Path(shutil.which("llama-server") or prefix / "bin/llama-server")
    if not program.exists():
        if not shutil.which("micromamba"):
            pytest.fail("put llama-server on PATH, or micromamba, which this test then uses to install it")
        subprocess.run(["micromamba", "create", "-y", "-p", prefix, "-c", "conda-forge", "llama.cpp"], check=True)
    return program


@pytest.fixture(scope="session")
def model_file(download_folder):
    path = download_folder / "smollm2-135m-instruct.gguf"
    if not path.exists():
        environment = download_folder / "converter"
        python = environment / "bin/python"
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *CONVERTER_PACKAGES], check=True)
        subprocess.run([python, Path(__file__).with_name("convert.py"), path], check=True)
    return path


@pytest.fixture(scope="session")
def llama_url(llama_program, model_file):
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    command = [llama_program, "--model", model_file, "--host", "127.0.0.1", "--port", str(port), "--offline"]
    command += ["--threads", "1", "--ctx-size", "4096", "--parallel", "1", "--jinja", "--no-webui"]
    with subprocess.Popen(command) as server:
        try:
            while not is_healthy(f"http://127.0.0.1:{port}/health"):
                assert server.poll() is None, "llama-server ended while starting: see its output"
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def is_healthy(url):
    try:
        urllib.request.urlopen(url, timeout=5).close()
    except OSError:
        return False
    return True
