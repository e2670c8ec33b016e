import sys

from rp2_utils.dest.destination import Destination
from rp2_utils.storage.folder import Folder
from tests.support.running import started, wait_until


def test_a_folder_that_another_worker_is_making_is_not_in_the_way(tmp_path):
    code = "import os\nos.mkdir('ready')\nwhile True: os.mkdir('data'); os.rmdir('data')"
    dest = Destination(Folder.at(tmp_path))
    with started([sys.executable, "-c", code], cwd=tmp_path) as other:
        wait_until((tmp_path / "ready").exists)
        for _ in range(5000):
            dest.check_free("data/file.parquet")
        assert other.poll() is None
