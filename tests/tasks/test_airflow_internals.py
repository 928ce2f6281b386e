"""What batchmap uses of Airflow beyond its public interface. A release that changes any of it must fail here."""

import os
import subprocess
import sys
from importlib.metadata import version

# Each name, with the arguments that batchmap passes by keyword.
AIRFLOW_2 = {
    "airflow.api.common.airflow_health:get_airflow_health": [],
    "airflow.api.common.trigger_dag:trigger_dag": ["execution_date", "replace_microseconds"],
    "airflow.configuration:DEFAULT_SECRETS_SEARCH_PATH.remove": [],
    "airflow.configuration:initialize_secrets_backends": [],
    "airflow.configuration:secrets_backend_list": [],
    "airflow.models.dag:DagContext.get_current_dag": [],
    "airflow.models.mappedoperator:MappedOperator.iter_mapped_dependants": [],
    "airflow.models.skipmixin:XCOM_SKIPMIXIN_KEY": [],
    "airflow.settings:Session.session_factory": [],
    "airflow.utils.log.secrets_masker:redact": [],
}
_RUNTIME = "airflow.sdk.execution_time.task_runner:RuntimeTaskInstance"
AIRFLOW_3 = {
    "airflow.api.common.airflow_health:get_airflow_health": [],
    "airflow.sdk._shared.secrets_masker:redact": [],
    "airflow.sdk.definitions._internal.contextmanager:DagContext.get_current_dag": [],
    "airflow.sdk.definitions.mappedoperator:MappedOperator.iter_mapped_dependants": [],
    "airflow.sdk.execution_time.comms:SetRenderedMapIndex": ["rendered_map_index"],
    "airflow.sdk.execution_time.comms:TriggerDagRun": ["dag_id", "run_id", "logical_date"],
    "airflow.sdk.execution_time.xcom:XCom.get_one": ["key", "dag_id", "run_id", "task_id"],
    "airflow.serialization.encoders:coerce_to_core_timetable": [],
    f"{_RUNTIME}.get_dr_count": ["run_ids", "states"],
    f"{_RUNTIME}.get_task_states": ["map_index", "task_ids", "run_ids"],
}
CHECK = """
from inspect import signature
from pkgutil import resolve_name

for name, keywords in {names}.items():
    found = resolve_name(name)
    assert not keywords or set(keywords) <= set(signature(found).parameters), name
"""


def test_the_internal_names_are_there_and_take_our_arguments(tmp_path):
    names = AIRFLOW_2 if version("apache-airflow").startswith("2.") else AIRFLOW_3
    command, env = (
        [sys.executable, "-c", CHECK.format(names=names)],
        os.environ | {"AIRFLOW_HOME": str(tmp_path)},
    )
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
