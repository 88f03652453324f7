import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ps_client import Client, Credentials, errors
from ps_core.v1 import service_pb2
from ps_server.rpc import secrets as server_secrets
from ps_server.rpc.guard import ROLES
from ps_server.rpc.tokens import Role, Tokens
from tests.support.certificates import Secrets
from tests.support.servers import ServerProcess, free_port
from tests.support.tables import Mirror, put_once, random_rows

METHODS = service_pb2.DESCRIPTOR.services_by_name["TrainingParameterServerService"].methods
READS = ("Lease", "Describe", "List", "Get", "Lookup", "Scan", "Digest", "Subscribe")
LONG = "secret" * 4
BAD_TOKEN_FILES = [LONG, f"root:{LONG}", "admin:secret", "# none", f"admin(ours):{LONG}"] + [
    f"read:{LONG}\n{line}"
    for line in (f"admin():{LONG}", f"admin(a,):{LONG}", f"admin(a:{LONG}", f"admin:{LONG} (a)")
]
DENIED = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)


@pytest.fixture(scope="module")
def secrets(tmp_path_factory):
    return Secrets(tmp_path_factory.mktemp("secrets"))


@pytest.fixture(scope="module")
def guarded(secrets):
    server = ServerProcess(secrets.folder / "data", *secrets.server_flags())
    yield server.start()
    server.kill()


@pytest.mark.parametrize("method", list(METHODS), ids=lambda method: method.name)
def test_every_call_needs_its_role(guarded, secrets, method):
    assert (ROLES[method.name] == Role.READ) == method.name.startswith(READS)
    tls = grpc.ssl_channel_credentials((secrets.folder / "ca.pem").read_bytes())
    tokens = {0: ["", "wrong" * 8]} | {role: [secrets.tokens[role.name.lower()]] for role in Role}
    with grpc.secure_channel(guarded.address, tls) as channel:
        call = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
        for role, choices in tokens.items():
            for token in choices:
                metadata = [("authorization", f"Bearer {token}")] if token else []
                answers = call(iter([b""]), metadata=metadata, timeout=60)
                try:
                    next(answers)
                    denied = False
                except grpc.RpcError as error:
                    denied = error.code() in DENIED
                answers.cancel()
                assert denied == (role < ROLES[method.name])
    assert not any(token in guarded.log_path.read_text() for token in secrets.tokens.values())


def test_clients_take_their_secrets_from_the_environment(guarded, secrets, monkeypatch, tmp_path):
    (tmp_path / "token").write_text(secrets.tokens["write"] + "\r\n")
    monkeypatch.setenv("PS_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("PS_TLS_CA", str(secrets.folder / "ca.pem"))
    assert secrets.tokens["write"] not in repr(Credentials.from_env())
    with Client(guarded.address, "from-env") as client:
        client.create_table("t", dim=4)
        expected = put_once(client, "t", [1], random_rows(1))
        assert Mirror().follow(client.subscribe(), 1).tables == {"t": expected}
        with pytest.raises(errors.AccessDeniedError, match="needs the admin role"):
            client.drop_table("t")
    with Client(guarded.address, "from-env", credentials=secrets.credentials("read")) as client:
        with pytest.raises(errors.AccessDeniedError, match="needs the write role"):
            put_once(client, "t", [1], random_rows(1))


def test_mutual_tls_admits_only_signed_clients_but_health_is_open(start_server, secrets, tmp_path):
    port = free_port()
    server = start_server(*secrets.server_flags(mutual=True), "--health-port", port)
    assert Client(server.address, credentials=secrets.credentials(mutual=True)).tables() == []
    stranger = Secrets(tmp_path / "stranger").credentials(mutual=True)
    for credentials in (Credentials(), secrets.credentials(), stranger):
        with pytest.raises(errors.UnavailableError, match="TLS"):
            Client(server.address, credentials=credentials, timeout=0.3).tables()
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert answer.status == answer.SERVING


def test_no_name_becomes_a_path(server):
    with Client(server.address, "../../model") as client:
        client.create_table("../../table", dim=4)
        client.create_snapshot("../../../snapshot")
        client.rollback("../../../snapshot")
    made = [path.name for path in server.data_dir.parents[1].rglob("*")]
    assert not {"model", "table", "snapshot"} & set(made) and "snapshot.json" in made


def test_the_longest_names_and_token_fit_in_metadata(shared_server):
    """Past 8 KiB, gRPC rejects a share of calls at random, so it takes several to tell."""
    name = "\N{GRINNING FACE}" * 127
    credentials = Credentials(token="t" * 4096)
    with Client(shared_server.address, name, credentials=credentials) as client:
        client.create_table("t", dim=4)
        for number in range(5):
            client.create_snapshot(f"{name}{number}")
        for _ in range(30):
            with pytest.raises(errors.NotFoundError, match="has no snapshot"):
                client.tables(snapshot=name)
    with pytest.raises(errors.InvalidInputError, match="at most 4096"):
        Credentials(token="t" * 4097)


def test_token_files_may_come_from_windows(tmp_path):
    text = "# ours\r\n\r\nREAD: " + "a" * 16 + " ,admin:" + "b" * 16 + "\r\n"
    (tmp_path / "tokens").write_text(text, "utf-8-sig")
    tokens = server_secrets.Secrets(token_file=tmp_path / "tokens").tokens
    tokens.authorize("Bearer " + "b" * 16, Role.ADMIN)
    with pytest.raises(errors.AccessDeniedError):
        tokens.authorize("Bearer " + "a" * 16, Role.WRITE)


@pytest.mark.parametrize("text", BAD_TOKEN_FILES)
def test_a_bad_token_file_is_refused_without_showing_it(text):
    with pytest.raises(errors.InvalidInputError, match="the file") as caught:
        Tokens(text, "the file")
    assert "secret" not in str(caught.value)
