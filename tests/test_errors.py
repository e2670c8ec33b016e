import pickle

import pytest

import rp2_utils
from tests.support.running import python, without


def test_every_error_survives_pickling_and_rebuilding_from_its_text():
    kinds = [getattr(rp2_utils, name) for name in rp2_utils.__all__ if name.endswith("Error")]
    assert len(kinds) == 9
    for kind in kinds:
        copy = pickle.loads(pickle.dumps(kind("the text")))
        assert (type(copy), str(copy)) == (kind, "the text")
        assert isinstance(copy, rp2_utils.Rp2Error)


@pytest.mark.parametrize(
    ("receipt", "installer"), [("uv-receipt.toml", "uv tool"), ("pipx_metadata.json", "pipx")]
)
def test_in_a_commands_own_environment_a_missing_extra_names_its_installer(
    tmp_path, receipt, installer
):
    (tmp_path / receipt).touch()
    code = """import sys, rp2_utils
sys.prefix = sys.argv[1]
try:
    rp2_utils.verify("s3://corpus")
except rp2_utils.UsageError as error:
    print(error)"""
    said = python(code, tmp_path, env=without("boto3", tmp_path))
    assert f"`{installer} install --force` as before, with s3 among" in said
