import pytest

from oddhost import Monitor, OddhostError
from oddhost.engine.serialization.signature import encode_signature


def test_load_names_pipeline_that_saved_state(tmp_path):
    (tmp_path / "state").write_bytes(encode_signature("had"))
    with pytest.raises(OddhostError, match="is a state of --detector had"):
        Monitor.load(tmp_path / "state")
