import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import hypothesis
import pytest

from tests.support.isolation import isolate

# Before anything imports a cloud library or `datasets`.
HOME = isolate()

from tests.support import clouds, corpora, plain  # noqa: E402
from tests.support.server import Server  # noqa: E402

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and so would every process that the tests interrupt.
    if not hasattr(config, "workerinput"):
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_unconfigure():
    shutil.rmtree(HOME, ignore_errors=True)


@pytest.fixture(autouse=True)
def own_cache_and_only_loopback(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("RP2_CACHE", str(tmp_path_factory.mktemp("cache")))
    yield
    escapes = Path(os.environ["RP2_TEST_ESCAPES"])
    if escapes.exists():
        tried = escapes.read_text()
        escapes.unlink()
        pytest.fail(f"a connection was tried beyond loopback: {tried}")


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Shared, so never changed. `mirror` is a copy for a test to change."""
    return corpora.standard(tmp_path_factory.mktemp("corpus"))


@pytest.fixture
def mirror(corpus, tmp_path):
    return shutil.copytree(corpus, tmp_path / "mirror")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="session")
def listing(corpus, tmp_path_factory):
    path = tmp_path_factory.mktemp("listing") / "tags.txt"
    path.write_text("\n".join([*plain.tags(corpus), corpora.NO_DOCUMENTS]))
    return path


@pytest.fixture
def host(corpus):
    with Server(corpus) as server:
        yield server


def _bucket_fixture(service):
    @pytest.fixture(scope="session")
    def fixture(corpus):
        with service() as (address, put), Server(upstream=address) as proxy:
            clouds.upload(put, corpus, "v1")
            yield SimpleNamespace(server=proxy, put=put)

    return fixture


s3_service, gcs_service = _bucket_fixture(clouds.s3), _bucket_fixture(clouds.gcs)


@pytest.fixture
def http(host):
    return SimpleNamespace(server=host, options={"source": host.url})


@pytest.fixture
def s3(s3_service, monkeypatch):
    s3_service.server.reset()
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_service.server.url)
    return SimpleNamespace(**vars(s3_service), options={"source": "s3://corpus/v1"})


@pytest.fixture
def gcs(gcs_service, monkeypatch):
    gcs_service.server.reset()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", gcs_service.server.url)
    options = {"source": "gs://corpus/v1", "anonymous": True}
    return SimpleNamespace(**vars(gcs_service), options=options)


@pytest.fixture(params=["http", "s3", "gcs"])
def remote(request):
    """Each kind of remote source, behind a server that can inject faults."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["s3", "gcs"])
def bucket(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def metadata(monkeypatch):
    with clouds.Metadata() as server:
        for name in ("HOST", "IP", "ROOT"):
            monkeypatch.setenv(f"GCE_METADATA_{name}", server.address)
        yield server


@pytest.fixture(scope="session")
def scheduler():
    """The address of a Dask cluster with two workers."""
    import distributed

    how = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with distributed.LocalCluster(
        n_workers=2, processes=True, scheduler_kwargs={"dashboard": False}, **how
    ) as cluster:
        yield cluster.scheduler_address
