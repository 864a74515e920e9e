"""What a bubblewrap workspace shows of this machine. Each test has its own home folder, with canaries for keys."""

import base64
import hashlib
import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from flowcage.workspace.toolchains import advice_for, find_toolchains, is_left_out
from tests.support.repositories import make_repository
from tests.support.workspaces import Stored, output

SECRET = "CANARY"
URL = f"https://user:{SECRET}@example.invalid/x"
ELF = "\x7fELF"


class Link(str):
    __slots__ = ()


def write(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Link):
            path.symlink_to(content)
        else:
            path.write_text(content)
            path.chmod(0o755)


def python(at):
    return {f"{at}/bin/python": ELF, f"{at}/lib/python3.12/os.py": ""}


def venv(at, base):
    return {f"{at}/pyvenv.cfg": f"home = {base}/bin\n", f"{at}/bin/python": Link(f"{base}/bin/python")}


def readable(shown):
    """Each file that a workspace could read, with its text."""
    found = {}
    for paths, is_copied in ((shown.programs + shown.caches, False), (shown.dependencies + shown.builds, True)):
        for top in paths:
            files = [top] if top.is_file() else [Path(at, name) for at, _, names in os.walk(top) for name in names]
            for file in files:
                if file == top or not (
                    file.is_symlink() or (is_copied and is_left_out(top, f"{file.relative_to(top)}"))
                ):
                    found[str(file)] = file.read_text()
    return found | shown.files


@pytest.fixture
def home(tmp_path):
    write(tmp_path / "home", {".ssh/id": SECRET, ".ssh/bin/python": SECRET, ".local/share/keys": SECRET})
    return tmp_path / "home"


async def find(folder, home, *path, **variables):
    entries = [entry if entry == "." else str(home / entry) for entry in path]
    shown = await find_toolchains(folder, {"HOME": str(home), "PATH": ":".join(entries), "KEY": SECRET, **variables})
    files = readable(shown)
    assert [name for name, text in (files | shown.env).items() if SECRET in text] == []
    return shown, {os.path.relpath(name, home) for name in files}


@pytest.fixture
def inside(bubblewrap, home, monkeypatch):
    """Runs a command in a real workspace, after it has searched all that it sees of the home folder for a canary."""

    async def run(folder, command, *path, **settings):
        monkeypatch.setenv("HOME", str(home))
        monkeypatch.setenv("PATH", ":".join([*(str(home / entry) for entry in path), "/usr/local/bin:/usr/bin:/bin"]))
        for name in ("CARGO_HOME", "RUSTUP_HOME", "VIRTUAL_ENV", "CONDA_PREFIX", "PYENV_ROOT", "PYENV_VERSION"):
            monkeypatch.delenv(name, raising=False)
        async with Stored(bubblewrap(folder, **settings)).attempt() as copy:
            assert (await copy.run(f"grep -rl {SECRET} {home}")).stdout == ""
            return await output(copy, command)

    return run


async def test_toolchains_come_without_the_credentials_beside_them(home, inside):
    manifests = dict.fromkeys(("a/Cargo.toml", "go.mod", "pom.xml", "package.json", "x.py"), "")
    choices = {".python-version": "3.12\n", ".tool-versions": "golang 1.22\nsecrets ../../.ssh\n"}
    project = make_repository(home / "shop", manifests | choices)
    script = (
        "#!/usr/bin/python3\nimport sys\nfrom pytest import main\nif __name__ == '__main__':\n    sys.exit(main())\n"
    )
    needed = {
        **python(".pyenv/versions/3.12.10"),
        **python("conda/envs/a"),
        **dict.fromkeys((".cargo/bin/cargo", ".cargo/registry/src/a", ".rustup/toolchains/a/bin/rustc"), ""),
        **dict.fromkeys((".nvm/v22/bin/node", ".nvm/v22/lib/node_modules/npm/a", ".cache/node/corepack/a"), ""),
        **dict.fromkeys((".asdf/installs/golang/1.22.1/go/pkg/tool/a", ".asdf/installs/golang/1.22.1/go/bin/go"), ""),
        **dict.fromkeys(("go/pkg/mod/cache/download/a", ".m2/repository/a", "jdk/lib/modules", "jdk/release"), ""),
        **dict.fromkeys((".volta/tools/image/node/20.1.0/bin/node", ".local/lib/python3.11/site-packages/a.py"), ""),
        ".local/bin/uv": ELF,
        ".local/bin/pytest": script,
        "pipx/poetry/bin/poetry": "",
        "pipx/poetry/pyvenv.cfg": "",
        ".cargo/git/db/a/config": f"url = {URL}",
        "go/pkg/mod/cache/vcs/a/config": f"url = {URL}",
        "conda/envs/a/lib/python3.12/site-packages/a.dist-info/direct_url.json": json.dumps({"url": URL}),
    }
    secrets = (
        *(".pyenv/.git/config", ".pyenv/versions/3.12.10/pip.conf", ".cargo/credentials.toml", ".nvm/v22/etc/npmrc"),
        *(".m2/settings.xml", ".local/bin/deploy", ".local/bin/poetry.sh", "bin/go", "bin/uvx", "pipx/poetry/pip.conf"),
        *(f"conda/envs/a/{name}" for name in (".condarc", "conda-meta/state", "etc/conda/activate.d/a.sh", "var/a")),
        *(".pyenv/versions/3.12.9/bin/python", ".asdf/installs/secrets/1/bin/a", "jdk/conf/management/a.password"),
    )
    cargo = f'[env]\nA = "{SECRET}"\n[registries.a]\nindex = "{URL}"\ntoken = "{SECRET}"\n[build]\nrustflags = ["-g"]\n'
    others = {
        **dict.fromkeys((".pyenv/shims/a", ".asdf/shims/a", ".volta/bin/a", ".local/lib/node_modules/a"), ""),
        ".volta/tools/user/platform.json": '{"node": {"runtime": "20.1.0"}}',
        ".cargo/config.toml": cargo,
        ".local/bin/poetry": Link(home / "pipx/poetry/bin/poetry"),
        "pipx/poetry/bin/activate": f"export PATH=a\nexport KEY={SECRET}\n",
        "fnm": Link(home / ".nvm/v22"),
    }
    write(home, needed | others | dict.fromkeys(secrets, SECRET))
    path = (".pyenv/shims", "conda/envs/a/bin", ".cargo/bin", "fnm/bin", ".asdf/shims", ".volta/bin", ".local/bin")
    variables = {
        "JAVA_HOME": str(home / "jdk"),
        "CC": "cc",
        "LD_LIBRARY_PATH": f"{project}:/usr/lib:",
        "CFLAGS": f"-DAPI_KEY={SECRET}",
    }
    shown, files = await find(project, home, *path, "bin", ".", ".ssh/bin", **variables)
    assert {*needed, ".local/bin/poetry"} - files == set()
    assert [os.path.relpath(entry, home) for entry in shown.search_path] == [
        *(".pyenv/versions/3.12.10/bin", "conda/envs/a/bin", ".cargo/bin", ".nvm/v22/bin"),
        *(".asdf/installs/golang/1.22.1/go/bin", ".volta/tools/image/node/20.1.0/bin", ".local/bin"),
    ]
    assert tomllib.loads(shown.files[str(home / ".cargo/config.toml")]) == {
        "registries": {"a": {"index": "https://example.invalid/x"}},
        "build": {"rustflags": ["-g"]},
    }
    assert {"CARGO_HOME", "RUSTUP_HOME", "GOMODCACHE", "MAVEN_OPTS", "JAVA_HOME", "CC"} <= set(shown.env)
    assert shown.env["LD_LIBRARY_PATH"] == "/usr/lib"
    assert len(shown.describe()) < 200
    assert (
        await inside(project, "touch $CARGO_HOME/new; which go", *path)
        == f"{home}/.asdf/installs/golang/1.22.1/go/bin/go"
    )
    assert not (home / ".cargo/new").exists()
    assert (await find(make_repository(home / "other", {"a.c": ""}), home, *path))[0].caches == []


@pytest.mark.parametrize("has_git", [True, False])
async def test_dependencies_and_builds_are_the_only_ignored_files_that_come(home, inside, has_git):
    project, base = home / "shop", home / ".local/share/uv/python/cpython-3.12"
    tracked = {
        ".gitignore": "*\n!*/\n!*.c\n/out/\n/kept/*\ntarget/\nnode_modules/\n/any name/\n*.egg-info/\n",
        "a.c": "",
    }
    make_repository(project, tracked) if has_git else write(project, tracked)
    packages = "any name/lib/python3.12/site-packages"
    needed = {
        **{f"{packages}/{name}": "" for name in ("certifi/cacert.pem", "a/token.py", "a/credentials.json", "a.pth")},
        **dict.fromkeys(
            ("web/node_modules/a/test/a.key", "src/a.egg-info/PKG-INFO", "src/_version.py", "src/a.so"), ""
        ),
        **dict.fromkeys(("target/debug/.fingerprint/a/lib-token.json", "target/.rustc_info.json", "Cargo.lock"), ""),
        **dict.fromkeys(("out/meson/meson-private/coredata.dat", "out/debug/_deps/a-src/.git/HEAD", "kept/a/a.o"), ""),
        **{f"{at}/CMakeCache.txt": f"CMAKE_CACHEFILE_DIR:INTERNAL={project / at}\n" for at in ("out/debug", "kept")},
    }
    secrets = (
        *(".env", "notes.txt", "out/notes.txt", "target/notes.txt", "any name/pip.conf", "any name/notes.txt"),
        *("any name/bin/postactivate", "web/node_modules/.npmrc", "web/node_modules/a/.env", "out/debug/server.key"),
        *("web/node_modules/.cache/a.js", "out/meson/meson-logs/testlog.txt", "out/debug/_deps/a-src/.git/config"),
    )
    others = {
        **venv("any name", base),
        **dict.fromkeys(("any name/bin/activate", "any name/bin/activate.fish"), f"export KEY={SECRET}"),
        **dict.fromkeys((f"{packages}/a.dist-info/direct_url.json", "uv.lock"), URL),
        "out/keyed/CMakeCache.txt": f"API_TOKEN:STRING={SECRET}\nCMAKE_CACHEFILE_DIR:INTERNAL={project}/out/keyed\n",
        "kept/.gitkeep": "",
    }
    write(project, needed | others | dict.fromkeys(secrets, SECRET))
    write(base.parent, python("cpython-3.12.1") | {base.name: Link("cpython-3.12.1")} | venv("active", "/usr"))
    if has_git:
        subprocess.run(["git", "add", "-f", "kept/.gitkeep"], cwd=project, check=True)
    shown, files = await find(project, home, VIRTUAL_ENV=str(base.parent / "active"))
    assert {f"shop/{name}" for name in (*needed, "any name/bin/activate")} - files == set()
    assert base in shown.programs
    assert (shown.search_path, shown.env["UV_NO_SYNC"]) == ([str(project / "any name/bin")], "1")
    assert "a credential keeps out/keyed, uv.lock out of the workspace" in shown.describe()
    if has_git:
        assert (
            await inside(project, ". any*/bin/activate && which python && rm -r any*")
            == f"{project}/any name/bin/python"
        )


async def test_a_build_comes_without_the_settings_that_hold_a_password(home, inside):
    sample = '{"password": "published"}'
    project = make_repository(home / "shop", {".gitignore": "build\n", "tests/login.json": sample, "config.json": "{}"})
    build = {
        "CMakeCache.txt": f"// Token: none\nCMAKE_CACHEFILE_DIR:INTERNAL={project}/build\n",
        "config.json": f'{{"api_key": "{SECRET}"}}',
        "bin/app.yaml": f"database: postgres://app:{SECRET}@db/app",
        "bin/sizes.json": "{}",
        "login.json": sample,
    }
    write(project / "build", build)
    seen = await inside(project, "cd build; find * -type f | sort")
    assert seen.split() == ["CMakeCache.txt", "bin/sizes.json", "login.json"]


async def test_a_folder_that_ignores_itself_does_so_in_the_copy(home, inside):
    project = make_repository(home / "shop", {"a.py": ""})
    own_rules = dict.fromkeys(("env/.gitignore", "out/.gitignore"), "*")
    write(project, venv("env", "/usr") | own_rules | {"env/etc/a": SECRET, "out/web/node_modules/a/a.js": ""})
    assert await inside(project, "git status --short; ls out/web") == "node_modules"


async def test_a_clone_cannot_name_a_path(home):
    write(home, python("private") | {"private/lib/key": SECRET, "private/lib/node_modules/a": SECRET})
    project = home / "clone"
    committed = {
        ".gitignore": "/secrets/\n/keys/\n/clones/\n/env/\n*.so\n*.lock\nnode_modules\n",
        ".venv": Link(home / "private"),
        "node_modules": Link(home / ".ssh"),
        "bin": Link(home / "private/bin"),
        **venv("a", home / ".ssh"),
        **venv("b", home / "private"),
        **venv("c", home / ".pyenv/versions/../../private"),
        **venv("secrets", "/usr"),
        "keys/CMakeCache.txt": f"CMAKE_CACHEFILE_DIR:INTERNAL={project}/keys\n",
        ".python-version": "../../private",
        "tools": Link(home / "private"),
    }
    make_repository(project, {"README": ""})
    write(project, committed)
    subprocess.run(["git", "add", "-f", "."], cwd=project, check=True)
    links = {name: Link(home / ".ssh/id") for name in ("a.so", "Cargo.lock")} | {"d/node_modules": Link(home / ".ssh")}
    local = dict.fromkeys(("secrets/bin/a", "secrets/lib/a", "keys/a", "clones/a/.git/a", "clones/a/lib/a"), SECRET)
    write(project, links | local | venv("clones/a", "/usr") | venv("env", home) | {"env/lib": Link(home / ".ssh")})
    write(home, {".pyenv/shims/a": "", ".pyenv/versions/a": "", "pyvenv.cfg": "", ".local/pyvenv.cfg": ""})
    write(home, {"bin/a": SECRET, ".local/bin/a": SECRET})
    variables = dict.fromkeys(("VIRTUAL_ENV", "JAVA_HOME", "RUSTUP_HOME"), str(project / "tools"))
    shown, files = await find(project, home, "clone/bin", ".pyenv/shims", "bin", ".local/bin", **variables)
    assert (files, shown.programs) == ({"clone/env/pyvenv.cfg"}, [])


async def test_a_package_gets_what_its_monorepo_holds_for_it(home, inside):
    sources = dict.fromkeys(("app/Cargo.toml", "api/src/a.py", "ui/a.js", "icons/a.js", "crates/a/a", "other/a"), "")
    cargo = '[workspace]\nmembers = ["app", "crates/*", "../.ssh", "private"]\n'
    top = make_repository(home / "mono", sources | {".gitignore": "venv\nnode_modules\nprivate\n", "Cargo.toml": cargo})
    named = (top / "api/src", top / "private", top / ".git", top, home / ".ssh", top / "app")
    links = {"node_modules/@a/ui": "../../ui", "ui/node_modules/icons": "../../icons", "node_modules/a": home / ".ssh"}
    write(top, venv("venv", "/usr") | {name: Link(target) for name, target in links.items()} | {"private/a": SECRET})
    write(top, {"venv/lib/python3.12/site-packages/a.pth": "\n".join(map(str, named)), "other/node_modules/a": SECRET})
    shown, _ = await find(top / "app", home)
    assert shown.packages == [top / name for name in ("api/src", "crates/a", "icons", "ui")]
    assert set(shown.dependencies) == {top / name for name in ("venv", "node_modules", "ui/node_modules", "Cargo.toml")}
    assert shown.search_path == [str(top / "venv/bin")]
    await inside(
        top / "app", "cat ../Cargo.toml ../node_modules/@a/ui/node_modules/icons/a.js && mkdir ../target/debug"
    )


async def test_poetry_s_environment_for_the_folder_is_found(home):
    project = make_repository(home / "shop", {"a.py": ""})
    digest = base64.urlsafe_b64encode(hashlib.sha256(bytes(project)).digest()).decode()[:8]
    kept = home / ".cache/pypoetry/virtualenvs"
    write(kept, venv(f"shop-{digest}-py3.12", home / "built") | venv("shop-12345678-py3.12", "/usr"))
    write(home, python("built"))
    shown, _ = await find(project, home)
    assert shown.programs == [kept / f"shop-{digest}-py3.12", home / "built"]
    assert shown.env["VIRTUAL_ENV"] == str(shown.programs[0])


async def test_flowcage_s_own_environment_makes_way_for_setup(home, monkeypatch):
    project = make_repository(home / "shop", {"a.py": ""})
    write(home, venv("own", "/usr"))
    monkeypatch.setattr(sys, "prefix", str(home / "own"))
    environ = {"HOME": str(home), "PATH": f"{home}/own/bin", "VIRTUAL_ENV": f"{home}/own"}
    found = [await find_toolchains(project, environ, has_setup=has_setup) for has_setup in (False, True)]
    assert [shown.search_path for shown in found] == [[f"{home}/own/bin"], []]


def test_advice_names_a_program_s_folder_but_never_the_user_s(home):
    write(home, dict.fromkeys(("zig/bin/zig", "zig/lib/a", ".local/bin/mine"), ""))
    environ = {"HOME": str(home), "PATH": f"{home}/zig/bin:{home}/.local/bin:/usr/bin"}
    assert f'read_only = ["{home}/zig"]' in advice_for("zig", environ)
    assert f'read_only = ["{home}/.local/bin/mine"]' in advice_for("mine", environ)
    assert [advice_for(name, environ) for name in ("absent", "env", f"{home}/.ssh/id")] == [None] * 3
