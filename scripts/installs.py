"""Install Perdure as a stranger would, outside the checkout, and use it.

    python scripts/installs.py [PYTHON ...]        the default is 3.11 3.12 3.13

Each Python gets the built wheel and the last commit by its git URL, and runs the demo, the server with its pages,
and a new Django project. The first does so again on the oldest versions that pyproject.toml allows, and then installs
each extra alone. It downloads the local model.
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
import tomllib
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from own_uv import ROOT, uv

MOST_PACKAGES = 36
OLDEST = f"-r{ROOT}/pyproject.toml", "--extra=all", "--extra=local", "--resolution=lowest-direct", "--only-binary=:all:"
PAGES = "/health", "/chat/assistant", "/widget.js", "/console", "/console.js"
ALONE = {
    "postgres": "import perdure.store.postgres",
    "redis": "import redis, perdure.engine.hints",
    "server": "import perdure.server",
    "django": "import perdure.django, perdure.api",
    "otel": "import perdure.observe.tracing, opentelemetry.exporter.otlp.proto.http.trace_exporter",
    "e2b": "import perdure.toolsets.e2b",
    "sqlite-vec": "from perdure.knowledge.stores import SQLiteVec; SQLiteVec('vectors.db')",
    "celery": "import perdure.celery",
    "litellm": "import perdure.models.litellm",
    "local": "import perdure.models.local.convert, perdure.models.local.server",
    "toolsets": "from perdure.toolsets import Files, Shell, Python, SQL, Skills, OpenAPI, MCP, Web, GitHub, Notion",
    "knowledge": "from perdure.knowledge import Knowledge, Memory",
    "workbench": "import perdure.cli.code",
}
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(("PERDURE_", "PYTHON"))}
ENVIRONMENT |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "HF_HUB_DISABLE_TELEMETRY": "1", "PERDURE_MODEL": "local:"}


def run(*command: object, cwd: Path) -> str:
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


@contextmanager
def installed(python: str, *wanted: str):
    """An empty folder, and the programs of an environment that has only this."""
    with tempfile.TemporaryDirectory() as name:
        run(uv(), "venv", "--python", python, "env", cwd=Path(name))
        run(uv(), "pip", "install", "--python", "env", *wanted, cwd=Path(name))
        Path(name, "project").mkdir()
        yield Path(name, "project"), Path(name, "env/bin")


def fetch_pages(command: list[str], prefix: str, cwd: Path) -> None:
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    opener, give_up = urllib.request.build_opener(urllib.request.ProxyHandler({})), time.monotonic() + 60
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command, str(port)], cwd=cwd, env=ENVIRONMENT, **quiet) as server:
        try:
            waiting = list(PAGES)
            while waiting:
                try:
                    opener.open(f"http://127.0.0.1:{port}{prefix}{waiting[0]}").close()
                    del waiting[0]
                except urllib.error.URLError as error:
                    if isinstance(error, urllib.error.HTTPError) or time.monotonic() > give_up:
                        sys.exit(f"{prefix}{waiting[0]} failed: {error}")
                    time.sleep(0.2)
        finally:
            server.terminate()


def use(folder: Path, programs: Path) -> None:
    perdure, python = programs / "perdure", programs / "python"
    run(perdure, "demo", cwd=folder)
    run(perdure, "init", "app", cwd=folder)
    fetch_pages([str(perdure), "serve", "agents.py", "--port"], "", folder / "app")
    run(programs / "django-admin", "startproject", "mysite", ".", cwd=folder)
    run(python, "manage.py", "startapp", "support", cwd=folder)
    with (folder / "mysite/settings.py").open("a") as settings, (folder / "mysite/urls.py").open("a") as urls:
        settings.write('INSTALLED_APPS += ["perdure.django", "support"]\n')
        urls.write('from django.urls import include\nurlpatterns += [path("ai/", include("perdure.django.urls"))]\n')
    for command in "startagent support", "migrate", "test support":
        run(python, "manage.py", *command.split(), cwd=folder)
    fetch_pages([str(python), "manage.py", "runserver", "--noreload"], "/ai", folder)


def main(pythons: list[str], dist: Path) -> None:
    run(uv(), "build", "--out-dir", dist, cwd=ROOT)  # the wheel is made from the source archive, which checks both
    sources = {"wheel": next(dist.glob("*.whl")).as_uri(), "git URL": f"git+{ROOT.as_uri()}"}
    for python in pythons:
        for kind, url in sources.items():
            with installed(python, f"perdure[all,local] @ {url}") as (folder, programs):
                use(folder, programs)
                print(f"ok  {run(programs / 'python', '--version', cwd=folder).strip()}, from the {kind}", flush=True)
    with installed(pythons[0], f"perdure @ {sources['wheel']}", *OLDEST) as (folder, programs):
        use(folder, programs)
        print("ok  the oldest versions", flush=True)
    with installed(pythons[0], f"perdure @ {sources['wheel']}") as (folder, programs):
        count = len(run(uv(), "pip", "freeze", "--python", programs / "python", cwd=folder).splitlines())
        run(programs / "perdure", "--help", cwd=folder)
        if count > MOST_PACKAGES:
            sys.exit(f"The base install has {count} packages, and should have at most {MOST_PACKAGES}.")
        print(f"ok  the base install, {count} packages", flush=True)
    for extra in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]:
        with installed(pythons[0], f"perdure[{extra}] @ {sources['wheel']}") as (folder, programs):
            run(programs / "python", "-c", ALONE.get(extra, "from perdure import Agent"), cwd=folder)
            print(f"ok  perdure[{extra}] alone", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as dist:
        main(sys.argv[1:] or ["3.11", "3.12", "3.13"], Path(dist))
