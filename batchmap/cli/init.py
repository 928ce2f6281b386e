"""`init`: a small project to start from."""

from __future__ import annotations

import re
from importlib.metadata import version
from pathlib import Path
from string import Template

import click

from batchmap.cli.options import say
from batchmap.errors import ConfigError
from batchmap.storage.paths import explained

_TEMPLATES = Path(__file__).parent / "templates"
_FILES = {
    "dags/$module.py": "dag.py.tmpl",
    "dags/$module.json": "names.json.tmpl",
    "dags/batchmap_admin.py": "admin.py.tmpl",
    "worker/main.py": "worker.py.tmpl",
    "worker/Dockerfile": "Dockerfile.tmpl",
    "tests/test_$module.py": "test.py.tmpl",
    "deploy.sh": "deploy.sh",
    **{f"terraform/{path.name}": f"terraform/{path.name}" for path in sorted(_TEMPLATES.glob("terraform/*"))},
}
# It also names the Cloud Run job, whose rules are the strictest.
_NAME = re.compile(r"[a-z]([a-z0-9_-]{0,47}[a-z0-9])?")


@click.command()
@click.argument("folder", default=".", type=click.Path(file_okay=False, path_type=Path))
@click.option("--name", default="uploads", show_default=True, help="Of the pipeline, its DAG and its job.")
def init(folder: Path, name: str) -> None:
    """Write a DAG, a worker, their test and their Terraform into FOLDER. No file is overwritten."""
    if not _NAME.fullmatch(name):
        raise ConfigError(
            f"--name is {name!r}. Use up to 49 lower-case letters, digits, _ and -, as in 'videos'."
        )
    # With the ending, a name such as "json" hides no module from the other DAGs.
    job, module = name.replace("_", "-"), f"{name.replace('-', '_')}_dag"
    short = job[:21].rstrip("-")  # A service account's name holds 30 characters, and a bucket's 63.
    values = {"name": name, "job": job, "short": short, "module": module, "version": version("batchmap")}
    link = folder / "terraform/terraform.tfvars.json"
    files = {folder / Template(path).substitute(values): template for path, template in _FILES.items()}
    if taken := [str(path) for path in (*files, link) if path.exists() or path.is_symlink()]:
        raise ConfigError(
            f"Nothing was written, because these exist: {', '.join(taken)}. Choose another folder."
        )
    with explained("write the project"):
        for path in files:
            path.parent.mkdir(parents=True, exist_ok=True)
        for path, template in files.items():
            text = (_TEMPLATES / template).read_text(encoding="utf-8")
            with path.open("x", encoding="utf-8") as file:
                file.write(Template(text).substitute(values) if template.endswith(".tmpl") else text)
        link.symlink_to(f"../dags/{module}.json")
        (folder / "deploy.sh").chmod(0o755)
    say(
        *(f"Wrote {path}" for path in files),
        "",
        f"Next, in {folder.absolute()}:",
        "  pytest    # Runs the worker and the DAG on the fakes.",
        f"  $EDITOR dags/{module}.json    # Your project, Composer environment and buckets.",
        "  terraform -chdir=terraform init && terraform -chdir=terraform apply",
        "  ./deploy.sh PATH_TO_BATCHMAP    # The image, the package and the DAGs.",
    )
