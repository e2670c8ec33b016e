"""Settings under which no library reaches a real host, a metadata address or the user's files."""

import os
import runpy
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
GUARD = Path(__file__).with_name("guard")
NOWHERE = "127.0.0.1:9"


def isolate():
    home = tempfile.mkdtemp(prefix="rp2-tests-")
    for name in list(os.environ):
        if name.upper().startswith(("AWS_", "GOOGLE_", "HF_")) or name.upper().endswith("_PROXY"):
            del os.environ[name]
    for name in ("RANK", "WORLD_SIZE"):
        os.environ.pop(name, None)
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ACCESS_KEY_ID="testing",
        AWS_SECRET_ACCESS_KEY="secret-for-testing",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_ENDPOINT_URL=f"http://{NOWHERE}",
        AWS_CONFIG_FILE=f"{home}/none",
        AWS_SHARED_CREDENTIALS_FILE=f"{home}/none",
        GCE_METADATA_HOST=NOWHERE,
        GCE_METADATA_IP=NOWHERE,
        GCE_METADATA_ROOT=NOWHERE,
        CLOUDSDK_CONFIG=f"{home}/gcloud",
        STORAGE_EMULATOR_HOST=f"http://{NOWHERE}",
        HF_HOME=f"{home}/hf",
        HF_HUB_CACHE=str(ROOT / ".hub_cache"),
        HF_ENDPOINT=f"http://{NOWHERE}",
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_UPDATE_DOWNLOAD_COUNTS="0",
        HF_DATASETS_DISABLE_PROGRESS_BARS="1",
        RP2_CACHE=f"{home}/rp2",
        RP2_TEST_ESCAPES=f"{home}/escapes",
        PYTHONPATH=str(GUARD),
        PYTHONDONTWRITEBYTECODE="",
        # Idle threads of torch and numpy spin, and would take the cores from the other tests.
        OMP_NUM_THREADS="1",
        OPENBLAS_NUM_THREADS="1",
    )
    runpy.run_path(str(GUARD / "sitecustomize.py"))
    return Path(home)
