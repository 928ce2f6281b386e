site_name: batchmap
site_description: Run a job on every new file with Airflow.
theme:
  name: material
  font: false
markdown_extensions:
  - pymdownx.superfences
  - tables
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Home: index.md
  - Start:
      - first-pipeline.md
      - concepts.md
      - testing.md
      - composer.md
      - migrating.md
  - The work:
      - files.md
      - schedules.md
      - companions.md
      - events.md
      - sftp.md
      - lists.md
  - The job:
      - worker.md
      - outputs.md
      - large-files.md
      - protocol.md
  - Runners:
      - cloud-run.md
      - cloud-batch.md
      - emr.md
      - in-task.md
      - other-operators.md
  - After the job:
      - results.md
      - releases.md
      - tidying.md
  - On call:
      - inspecting.md
      - web.md
      - monitoring.md
      - troubleshooting.md
  - Reference:
      - limits.md
      - ledger.md
      - guarantees.md
      - performance.md
      - api.md
