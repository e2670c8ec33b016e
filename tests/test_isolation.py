from tests.support.running import python


def test_every_process_stops_and_records_a_connection_beyond_loopback(tmp_path, monkeypatch):
    # Only the audit event is raised. No socket is opened.
    code = """
import sys
sys.audit("socket.connect", None, ("127.0.0.1", 1))
try:
    sys.audit("socket.connect", None, ("host.invalid", 1))
except PermissionError:
    print("stopped")
"""
    with monkeypatch.context() as scope:
        scope.setenv("RP2_TEST_ESCAPES", str(tmp_path / "log"))
        assert python(code) == "stopped\n"
    assert (tmp_path / "log").read_text().split()[0] == "host.invalid"
