"""What a job and its scheduler tell each other: through staging, and in the variables that a launch sets.

The variables are named here so that parsing a DAG file loads no more of the package.
"""

MANIFEST_VARIABLE = "BATCHMAP_MANIFEST"
FILES_VARIABLE = "BATCHMAP_FILES"
TOKEN_VARIABLE = "BATCHMAP_TOKEN"
# The execution's name, where no platform gives it one.
EXECUTION_VARIABLE = "BATCHMAP_EXECUTION"
# The manifest that a worker is already going through, as it tells the programs that it starts.
IN_WORK_VARIABLE = "BATCHMAP_IN_WORK"
# Followed by a number. Workers of every release mask a variable with such a name.
SECRET_VARIABLE = "BATCHMAP_SECRET_"
