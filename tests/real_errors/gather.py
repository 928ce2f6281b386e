"""Adds programs to `corpus.json.xz`: `python -m tests.real_errors.gather NAME...`. They must be installed."""

import json
import lzma
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from sqlalchemy.engine import make_url

from batchmap import Ledger
from deployment.postgres import Postgres
from tests.real_errors import CORPUS, corpus
from tests.real_errors.programs import JAVA, PROGRAMS

NAMES = ["map", "IMG_0042", "Bob's bad trip (2)", "données été", "404", "error", "2026-01-31.v2", "請求書"]
WORDS = ["alice", "berlin", "carrot", "dune", "ember", "fjord", "gecko", "harbour", "iris", "juniper", "kiwi"]


def gather(program, folder, env):
    """Each failure's kind, key and error, as the ledger has them."""
    kinds = {}
    for number, (kind, content) in enumerate(program.kinds.items()):
        (folder / "in" / str(number)).mkdir(parents=True)
        for n, name in enumerate(NAMES):
            path = folder / "in" / str(number) / (name + program.suffix)
            data = content(n, WORDS[(n + 3 * number) % len(WORDS)])
            path.write_bytes(data if isinstance(data, bytes) else data.encode())
            kinds[str(path)] = kind
    if callable(program.run):
        return [[kind, key, error] for key, kind in kinds.items() if (error := raised(program.run, key))]
    output = ["--output", f"{folder}/out/{{reldir}}/{{stem}}.jpg"] * ("{out}" in program.run)
    options = ["--files-per-job=100", "--max-jobs=1", "--start-from=all", *output]
    command = [
        sys.executable,
        "-m",
        "batchmap",
        "run",
        "real",
        f"{folder}/in/**/*",
        *options,
        "--",
        *program.run,
    ]
    subprocess.run(command, cwd=folder, env=env | {"LC_ALL": program.locale}, capture_output=True)
    with Ledger(f"sqlite:///{folder}/batchmap.db") as ledger:
        return sorted([kinds[each.key], each.key, each.error] for each in ledger.export("real") if each.error)


def raised(handler, key):
    try:
        handler(Path(key))
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def main(names):
    found = corpus() if CORPUS.exists() else {}
    with Postgres() as server, tempfile.TemporaryDirectory() as classes:
        url = make_url(server.create_database())
        env = dict(os.environ, CLASSPATH=classes, PGHOST=url.host, PGPORT=str(url.port))
        env |= {"PGUSER": url.username, "PGPASSWORD": url.password, "PGDATABASE": url.database}
        Path(classes, "Load.java").write_text(JAVA)
        subprocess.run(["javac", "Load.java"], cwd=classes, check=True)
        for name in names:
            with tempfile.TemporaryDirectory() as folder:
                failures = json.dumps(gather(PROGRAMS[name], Path(folder), env)).replace(
                    folder, "/srv/uploads"
                )
            said = subprocess.getoutput(PROGRAMS[name].version).strip()
            found[name] = {"version": said.splitlines()[0], "failures": json.loads(failures)}
            print(
                name, len(found[name]["failures"]), "of", len(PROGRAMS[name].kinds) * len(NAMES), flush=True
            )
            CORPUS.write_bytes(lzma.compress(json.dumps(found).encode()))


if __name__ == "__main__":
    main(sys.argv[1:] or PROGRAMS)
