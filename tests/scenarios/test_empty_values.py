"""A value that comes out empty never widens a pattern or changes an archive."""

import pytest
from click.testing import CliRunner

from batchmap import ConfigError, Files
from batchmap.cli import main
from tests.scenarios.interfaces import command
from tests.scenarios.jobs import add_to, deploy, once

CUSTOMER = "{{ params.customer }}"


@pytest.fixture
def customers(world):
    deploy(world)
    return [*add_to(world, "customers/acme", 1), *add_to(world, "customers/globex", 1)]


def files_in(folder):
    return sorted(str(path) for path in folder.rglob("*.txt"))


def assert_refused(run, template):
    assert not run.ok
    assert template in run.xcom("report", key="summary")["text"]


@pytest.mark.parametrize(
    ("template", "value"),
    [
        (CUSTOMER, ""),
        *(
            pytest.param(*each, marks=pytest.mark.long)
            for each in [
                (CUSTOMER, " "),
                (CUSTOMER, None),
                (CUSTOMER, "/"),
                (CUSTOMER, "."),
                (CUSTOMER, "acme/.."),
                ("{{ dag_run.conf.get('other') }}", "acme"),
                ("{{ var.value.get('customer', '') }}", "acme"),
                ("{{ var.value.customer }}", "acme"),
                ("{{ './' ~ params.customer ~ '/acme' }}", ""),
                ("{{ params.customer | lower }}", None),
            ]
        ),
    ],
)
def test_an_empty_value_in_a_pattern_lists_nothing(world, run_world, customers, template, value):
    source = {"pattern": f"{world.folder}/customers/{template}/**/*.txt", "move_to": f"{world.root}/archive"}
    run = run_world(source=source, conf={"customer": value})
    assert not world.handled()
    assert files_in(world.folder) == customers
    assert_refused(run, template)


@pytest.mark.long
def test_an_empty_value_at_the_end_of_a_buckets_pattern_lists_nothing(world, run_world, gcs):
    world.deploy(command=["true"])
    gcs.put("gs://in/customers/acme/a.csv", "ok")
    source = {"pattern": f"gs://in/customers/{CUSTOMER}"}
    assert_refused(run_world(source=source, conf={"customer": ""}, env=gcs.env), CUSTOMER)
    assert gcs.count("list") == 0


@pytest.mark.long
@pytest.mark.parametrize("start", ["", "ROOT/archive/"], ids=["all of it", "its end"])
def test_an_empty_value_in_an_archive_moves_nothing(world, run_world, customers, start):
    move_to = start.replace("ROOT", str(world.root)) + CUSTOMER
    assert_refused(run_world(source={"move_to": move_to}, conf={"customer": ""}), CUSTOMER)
    assert files_in(world.folder) == customers


@pytest.mark.long
def test_a_value_in_an_archive_stays_text(world, run_world, customers):
    assert run_world(source={"move_to": f"{world.root}/archive/{CUSTOMER}"}, conf={"customer": "[a]"}).ok
    assert len(files_in(world.root / "archive/[a]")) == 2


@pytest.mark.long
@pytest.mark.parametrize(
    ("template", "value", "taken"),
    [
        (CUSTOMER, "*", 0),
        (CUSTOMER, "acme/", 1),
        ("{{ params.customer or 'acme' }}", "", 1),
        ("{{ params.other | default('acme') }}", "", 1),
        ("{{ params.customer[:4] if params.customer else 'none' }}", "acme ltd", 1),
        ("{% if params.customer %}{{ params.customer }}{% endif %}", "", 2),
    ],
)
def test_a_wildcard_is_text_and_a_template_may_say_what_empty_means(
    world, run_world, customers, template, value, taken
):
    (world.folder / "customers/*").mkdir()
    source = {"pattern": f"{world.folder}/customers/{template}/**/*.txt"}
    assert run_world(source=source, conf={"customer": value}).ok
    assert world.handled() == once(customers[:taken])


@pytest.mark.parametrize(
    "arguments",
    [
        {"pattern": "in//**"},
        {"pattern": "in//{{ ds }}/*"},
        {"pattern": "/**/*.csv"},
        {"pattern": "gs://in/*//**"},
        {"pattern": "in/**", "move_to": ""},
        {"pattern": "in/**", "move_to": " "},
        {"pattern": "in/**", "move_to": "archive//csv"},
    ],
    ids=str,
)
def test_what_an_empty_value_leaves_in_an_f_string_is_refused(arguments):
    with pytest.raises(ConfigError, match="empty"):
        Files(**arguments)


@pytest.mark.parametrize(
    ("glob", "options", "code"),
    [("//**", [], 1), ("/**", ["--move-to", ""], 2), ("/**", ["--start-from", ""], 2)],
)
def test_so_is_an_unset_shell_variable(world, customers, glob, options, code):
    arguments = [
        "run",
        "clips",
        f"{world.folder}{glob}",
        *options,
        "--ledger",
        world.ledger_url,
        "--",
        "true",
    ]
    result = CliRunner().invoke(main, arguments)
    assert (result.exit_code, "empty" in result.output) == (code, True)


def test_an_empty_run_id_cancels_nothing(world, customers):
    world.pipeline().discover()
    assert "It is empty" in command(world, "cancel", "clips", "--run", "", "--yes", code=2)
