import pickle

import rp2_utils


def test_every_error_survives_pickling_and_rebuilding_from_its_text():
    kinds = [getattr(rp2_utils, name) for name in rp2_utils.__all__ if name.endswith("Error")]
    assert len(kinds) == 9
    for kind in kinds:
        copy = pickle.loads(pickle.dumps(kind("the text")))
        assert (type(copy), str(copy)) == (kind, "the text")
        assert isinstance(copy, rp2_utils.Rp2Error)
