"""Airflow's entry point. It loads while Airflow is still starting, so it imports nothing."""


def provider_info() -> dict[str, object]:
    return {
        "package-name": "batchmap",
        "name": "batchmap",
        "description": "Run a job on every new file, in batches, and keep a ledger of what is done.",
        # Airflow 2 drops a link from a serialized DAG unless its class is registered.
        "extra-links": [f"batchmap.tasks.links.{name}Link" for name in ("Execution", "Logs", "Files")],
    }
