import json

import pytest

from batchmap.errors import missing_extra

GIT = {"url": "https://example.com/batchmap.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
EDITABLE = {"url": "file:///my%20code", "dir_info": {"editable": True}}


@pytest.mark.parametrize(
    ("installer", "origin", "command"),
    [
        ("pip", None, "pip install 'batchmap[aws]==1.2'"),
        ("pip", GIT, "pip install 'batchmap[aws] @ git+https://example.com/batchmap.git@abc'"),
        ("uv", EDITABLE, "uv pip install --editable '/my code[aws]'"),
        ("uv", {"url": "file:///b.whl"}, "uv pip install 'batchmap[aws] @ file:///b.whl'"),
    ],
)
def test_a_missing_extra_is_installed_from_where_this_copy_came(
    tmp_path, monkeypatch, installer, origin, command
):
    record = tmp_path / "batchmap-1.2.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: batchmap\nVersion: 1.2\n")
    (record / "INSTALLER").write_text(f"{installer}\n")
    if origin:
        (record / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(tmp_path)
    assert missing_extra("aws", "S3").fix == command
