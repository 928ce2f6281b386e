"""The environment variables that a launch sets. They stand apart so that parsing a DAG file loads no more."""

MANIFEST_VARIABLE = "BATCHMAP_MANIFEST"
FILES_VARIABLE = "BATCHMAP_FILES"
TOKEN_VARIABLE = "BATCHMAP_TOKEN"
# Followed by a number. Workers of every release mask a variable with such a name.
SECRET_VARIABLE = "BATCHMAP_SECRET_"
