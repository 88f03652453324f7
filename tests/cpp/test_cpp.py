"""The C++ client, built as docs/cpp.md says, against real shards and Python's client."""

import json
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest

from ps_client import Client, Credentials, TableSchema
from ps_core.v1 import service_pb2 as rpc
from ps_tools import secrets as secret_files
from tests.support.calls import launcher_with
from tests.support.certificates import Secrets
from tests.support.deployments import ROOT, run, tool
from tests.support.gateway import Gateway
from tests.support.inspecting import Inspector
from tests.support.proxy import Proxy
from tests.support.raw import raw_stub
from tests.support.servers import ServerProcess, wait_until

pytestmark = pytest.mark.slow

ENCODINGS = ["exact", "float16", "int8", "int4"]
CODES = {code.value[0]: code.name for code in grpc.StatusCode}
IDS = np.array([-(2**63), *range(-20, 100), 2**63 - 1])
READER, WRITER = "r" * 32, "w" * 32
ABSENT = [404, 2**40]
OTHER_TYPES = ["float64", "int8", "int16", "int32", "int64", "uint8", "bool"]
# Odd widths leave padding between the matrices, and half a byte at the end of an int4 row.
POOLABLE = [
    TableSchema("tables.user", 64),
    TableSchema("item", 5, "float16", raw_ids=True),
    TableSchema("größe", 3, "bfloat16"),
    TableSchema("dense", 7, kind="parameter"),
]
SCHEMAS = [*POOLABLE, *(TableSchema(name, 3, name, kind="buffer") for name in OTHER_TYPES)]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """The folder that holds the manual's `ranker`, and `driver`."""
    tool("grpc_cpp_plugin")  # which comes with the libraries
    folder, page = tmp_path_factory.mktemp("cpp"), (ROOT / "docs" / "cpp.md").read_text()
    blocks = dict(re.findall(r"^```(\w+)\n(.*?)^```", page, re.DOTALL | re.MULTILINE))
    (folder / "raw-embedding-streaming").symlink_to(ROOT)
    (folder / "ranker.cc").write_text(blocks["cpp"])
    (folder / "CMakeLists.txt").write_text(
        blocks["cmake"]
        + f'add_executable(driver "{Path(__file__).with_name("driver.cc")}")\n'
        + "target_link_libraries(driver PRIVATE ps_client)\n"
    )
    flags = "-Wall -Wextra -Werror -D_GLIBCXX_ASSERTIONS " + os.environ.get("CXXFLAGS", "")
    run(tool("cmake"), "-S", folder, "-B", folder / "build", f"-DCMAKE_CXX_FLAGS={flags}")
    run(tool("cmake"), "--build", folder / "build", "--parallel", "2")
    return folder / "build"


class CppError(Exception):
    pass


class Driver:
    """A C++ client in a process. Its answers have an array for each field of each table."""

    def __init__(self, process):
        self._process = process
        self._answer()

    def read(self, call, wanted, encoding="exact", *, snapshot="", label="", timeout=60, threads=1):
        words = [call, threads, ENCODINGS.index(encoding), f'"{snapshot}"', f'"{label}"']
        words += [int(1000 * timeout), len(wanted)]
        for table, given in wanted.items():
            words.append(f'"{table}"')
            for items in (given, (), ()) if call == "get" else (*given, ())[:3]:
                words += [len(items), *np.asarray(items).tolist()]
        print(*words, file=self._process.stdin, flush=True)
        answer = self._answer()
        self.snapshot = answer["snapshot"]
        return dict(zip(wanted, map(self._arrays, answer["tables"]), strict=True))

    def _answer(self):
        first, *others = json.loads(self._process.stdout.readline())
        assert all(other == first for other in others)
        if "error" in first:
            transient = ", transient" * first["transient"]
            raise CppError(f"{CODES[first['code']]}{transient}: {first['error']}")
        return first

    @staticmethod
    def _arrays(table):
        dim, types = table.pop("dim"), {"values": np.float32, "data": np.uint8}
        arrays = {k: np.frombuffer(bytes.fromhex(v), types.get(k, "i8")) for k, v in table.items()}
        return arrays | {"values": arrays["values"].reshape(-1, dim)}


@pytest.fixture
def connect(build):
    processes = []

    def connect(address, timeout=60, **variables):
        process = subprocess.Popen(
            [build / "driver", str(int(1000 * timeout))],
            env=os.environ | {"PS_ADDRESS": address} | {k: str(v) for k, v in variables.items()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            encoding="utf-8",
        )
        processes.append(process)
        return Driver(process)

    yield connect
    for process in processes:
        process.communicate(timeout=60)
        assert process.returncode == 0


@pytest.fixture
def python(shared_fleet, model_name):
    with Client(shared_fleet[0].address, model_name) as client:
        yield client


@pytest.fixture
def cpp(connect, shared_fleet, model_name):
    return connect(shared_fleet[2].address, PS_MODEL=model_name)


@pytest.fixture
def start_with(tmp_path, started):
    """Starts a server with a table, after a statement that changes one of its constants."""

    def start(statement):
        (tokens := tmp_path / "tokens").write_text(f"read:{READER}\nwrite:{WRITER}")
        launcher = launcher_with(statement)
        started.append(ServerProcess(tmp_path / "data", "--token-file", tokens, launcher=launcher))
        address, credentials = started[-1].start().address, Credentials(token=WRITER)
        with Client(address, credentials=credentials) as python, python.writer() as writer:
            writer.declare(TableSchema("t", 1))
            writer.put("t", [1], np.float32([[7]]))
        return started[-1]

    return start


def fill(client, step=1, schemas=SCHEMAS):
    """Returns each table's rows, in the order of IDS."""
    rng, written = np.random.default_rng(step), {}
    with client.writer() as writer:
        for schema in schemas:
            rows = 20 * rng.standard_normal((len(IDS), schema.dim))
            if schema.kind == "buffer":
                rows = rows.astype(np.int64)
            written[schema.name] = rows = rows.astype(schema.dtype)
            writer.declare(schema)
            writer.put(schema.name, IDS, rows, step, raw_ids=IDS // 3 if schema.raw_ids else None)
    return written


def check_rows(cpp, python, wanted, encoding="exact"):
    ours, theirs = cpp.read("get", wanted, encoding), python.get_many(wanted, encoding=encoding)
    for table, lookup in theirs.items():
        got, raw_ids = ours[table], () if lookup.raw_ids is None else lookup.raw_ids
        assert got["data"].tobytes() == lookup.rows.tobytes()
        assert np.array_equal(got["values"], lookup.decoded(), equal_nan=True)
        assert np.array_equal(got["steps"], lookup.steps)
        assert np.array_equal(got["raw_ids"], raw_ids)
        assert np.array_equal(got["missing"], np.flatnonzero(~lookup.found))
        assert np.array_equal(got["overflowed"], lookup.overflowed)
    return ours


def check_bags(cpp, python, wanted, mode, encoding):
    by_offsets = {
        table: (ids, np.cumsum([0, *lengths])[:-1], *weights)
        for table, (ids, lengths, *weights) in wanted.items()
    }
    ours = cpp.read(mode, wanted, encoding, threads=4)
    theirs = python.pool(by_offsets, mode=mode, encoding=encoding)
    for table, (ids, *_) in wanted.items():
        assert np.array_equal(ours[table]["values"], theirs[table])
        assert np.array_equal(ids[ours[table]["missing"]], theirs.missing.get(table, ()))
    return ours


def test_rows_equal_pythons_in_every_type_and_encoding(cpp, python):
    written, rng = fill(python), np.random.default_rng(0)
    for table, got in cpp.read("get", dict.fromkeys(written, IDS), threads=8).items():
        assert np.array_equal(got["values"], written[table].astype(np.float32))
    for encoding in ENCODINGS:
        for most in (0, 1, 3, 200):  # few ids leave some shards out
            wanted = {t: rng.choice([*IDS, *ABSENT], rng.integers(most + 1)) for t in written}
            check_rows(cpp, python, wanted, encoding)
        check_rows(cpp, python, {"user": [*ABSENT, 7, 7], "tables.user": [7]}, encoding)
    assert cpp.read("get", {}) == cpp.read("sum", {}) == {}


def test_every_16_bit_float_is_decoded(cpp, python):
    bits, ids = np.arange(2**16, dtype=np.uint16).reshape(256, 256), np.arange(256)
    for name in ("float16", "bfloat16"):
        schema = TableSchema(name, 256, name, kind="buffer")
        with python.writer() as writer:
            writer.declare(schema)
            writer.put(name, ids, bits.view(schema.dtype), 1)
        got, expected = cpp.read("get", {name: ids})[name], bits.view(schema.dtype).astype("f4")
        assert np.array_equal(got["values"], expected, equal_nan=True)
        assert np.array_equal(np.signbit(got["values"]), bits >> 15)


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_pooled_rows_equal_pythons(cpp, python, mode):
    written, rng = fill(python, schemas=POOLABLE), np.random.default_rng(0)
    for encoding in ENCODINGS:
        for bags, longest in ((0, 0), (2, 0), (1, 1), (30, 9)):
            wanted = {}
            for table in written:
                lengths = rng.integers(longest + 1, size=rng.integers(bags + 1))
                wanted[table] = (rng.choice([*IDS, *ABSENT], lengths.sum()), lengths)
            check_bags(cpp, python, wanted, mode, encoding)
            if mode == "sum":  # and one table has weights
                wanted["item"] += (rng.standard_normal(len(wanted["item"][0]), np.float32),)
                check_bags(cpp, python, wanted, mode, encoding)
    got = cpp.read(mode, {"user": (IDS, [len(IDS)])})["user"]["values"][0]
    assert np.allclose(got, getattr(written["tables.user"], mode)(axis=0), atol=1e-3)


def test_an_overflowing_row_is_reported_and_pooled_exactly(cpp, python):
    fill(python, schemas=POOLABLE)
    python.create_table("large", 2)
    with python.writer() as writer:
        writer.put("large", range(8), np.float32([[-1e6 if i % 2 else 1, 2] for i in range(8)]), 1)
    for encoding in ENCODINGS[1:]:
        got = check_rows(cpp, python, {"user": IDS, "large": np.arange(8)}, encoding)
        assert got["large"]["overflowed"].tolist() == [1, 3, 5, 7]
        got = check_bags(cpp, python, {"large": (np.arange(8), [8])}, "sum", encoding)
        assert got["large"]["values"].tolist() == [[4 - 4e6, 16]]


def test_a_label_gives_one_snapshot_while_the_shards_disagree(cpp, python, shared_fleet):
    def check(expected, **where):
        for count in (1, len(IDS)):
            got = cpp.read("get", {"user": IDS[:count]}, **where)["user"]["values"]
            assert cpp.snapshot == expected and np.array_equal(got, rows[expected][:count])
        got = cpp.read("sum", {"user": (IDS, [1] * len(IDS))}, **where)["user"]["values"]
        assert cpp.snapshot == expected and np.array_equal(got, rows[expected])

    def on_shard(index, method, request):
        request.model = python.model
        with raw_stub(shared_fleet[index].address) as stub:
            getattr(stub, method)(request)

    def promote(shard, label, snapshot):
        on_shard(shard, "Promote", rpc.PromoteRequest(label=label, snapshot=snapshot))

    rows = {}
    for step, name in enumerate(["old", "new", ""], 1):
        rows[name] = fill(python, step, POOLABLE[:1])["tables.user"]
        if name:
            python.create_snapshot(name)
    python.promote("old")
    check("")
    check("new", snapshot="new")
    check("old", label="production")
    check("new", label="latest")

    promote(0, "production", "new")  # cut short after the first shard
    promote(0, "canary", "old")
    check("new", label="production")
    check("old", label="canary")
    promote(0, "production", "")
    with pytest.raises(CppError, match=r"NOT_FOUND.*no label 'production'; promote"):
        check("", label="production")

    for shard in range(3):  # parts that share only a name
        on_shard(shard, "CreateSnapshot", rpc.CreateSnapshotRequest(name="mix", token=f"t{shard}"))
        check("new", label="latest")
    with pytest.raises(CppError, match=r"NOT_FOUND.*'mix' is missing on some shards"):
        cpp.read("get", {"user": IDS}, snapshot="mix")


def test_latest_stays_rolled_back_while_the_shards_disagree(cpp, python, shared_fleet):
    for step, name in enumerate(["good", "diverged"], 1):
        fill(python, step, POOLABLE[:1])
        python.create_snapshot(name)
    python.rollback("good")
    with raw_stub(shared_fleet[0].address) as stub:  # the first part of the next snapshot
        stub.CreateSnapshot(rpc.CreateSnapshotRequest(model=python.model, name="next"))
    cpp.read("get", {"user": IDS}, label="latest")
    assert cpp.snapshot == "good"


def test_latest_names_a_shard_that_has_lost_the_newest_snapshot(connect, start_fleet):
    shards = start_fleet([1, 1])
    with Client(shards[0].address) as python:
        fill(python, schemas=POOLABLE[:1])
        python.create_snapshot("newest")
    shards[1].wipe()
    shards[1].start()
    with pytest.raises(CppError, match=r"^ABORTED.*: shard 1 has lost history"):
        connect(shards[0].address).read("get", {"user": IDS}, label="latest")


def test_the_manuals_program_runs(build, python):
    fill(python, schemas=POOLABLE)
    python.promote(python.create_snapshot("monday").name)
    variables = {"PS_ADDRESS": python.address, "PS_MODEL": python.model}
    said = run(build / "ranker", env=os.environ | variables)
    assert said == "monday lacks 1 of the items\n10 pooled values\n"


def test_bad_reads_name_their_cause_and_leave_the_client_usable(cpp, python):
    fill(python)
    python.create_table("wide", 65_536)
    for arguments, options, message in [
        (("get", {"absent": [1]}), {}, "NOT_FOUND: shard .*absent"),
        (("get", {"user": [1]}), {"snapshot": "absent"}, "NOT_FOUND: .*absent"),
        (("get", {"user": [1]}), {"label": "latest"}, "NOT_FOUND: .*take a snapshot"),
        (("get", {"user": [1]}), {"snapshot": "a", "label": "b"}, "INVALID.*not both"),
        (("get", {"wide": [1] * 129}), {}, "INVALID.*split it"),
        (("sum", {"int8": ([1], [1])}), {}, "INVALID.*can be pooled"),
        (("sum", {"user": ([1], [2**32 - 1, 2])}), {}, "INVALID.*'user'.*must add up"),
        (("sum", {"user": ([1, 2], [2], [0.5])}), {}, "INVALID.*a weight for each"),
        (("mean", {"user": ([1], [1], [0.5])}), {}, "INVALID.*only their sum"),
    ]:
        with pytest.raises(CppError, match=message):
            cpp.read(*arguments, **options)
    check_rows(cpp, python, {"wide": [1] * 20, "user": IDS})  # over gRPC's usual 4 MiB


def test_a_shard_that_is_away_is_named_and_waited_for(connect, start_fleet):
    shards = start_fleet([1, 1])
    with Client(shards[0].address) as python:
        rows = fill(python, schemas=POOLABLE[:1])["tables.user"]
        alive = python.placement().shard_of(IDS) == 1
    addresses, named = (
        f"{shards[0].address}, {shards[1].address}",
        f"shard 0 at {shards[0].address}",
    )

    shards[0].pause()
    cpp = connect(addresses, timeout=4)
    with pytest.raises(CppError, match=f"DEADLINE_EXCEEDED, transient: {named} did not answer"):
        cpp.read("get", {"user": IDS}, timeout=1)
    shards[0].kill()
    with pytest.raises(CppError, match=f"UNAVAILABLE, transient: cannot reach {named}"):
        cpp.read("get", {"user": IDS}, timeout=1)
    assert np.array_equal(cpp.read("get", {"user": IDS[alive]})["user"]["values"], rows[alive])
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(cpp.read, "get", {"user": IDS}, timeout=9e15, threads=4)
        shards[0].start()
        assert np.array_equal(waiting.result()["user"]["values"], rows)


def test_reads_go_over_streams_and_large_ones_do_not(connect, start_with):
    server = start_with("guard.ROLES['Lookup'] = guard.Role.ADMIN")
    cpp = connect(server.address, PS_TOKEN=READER)
    for _ in range(3):
        assert cpp.read("get", {"t": [1]}, threads=8)["t"]["values"] == 7
        with pytest.raises(CppError, match="NOT_FOUND"):
            cpp.read("get", {"absent": [1]})
    with pytest.raises(CppError, match="PERMISSION_DENIED"):
        cpp.read("get", {"t": [1] * 20_000})


@pytest.mark.parametrize(
    "change", ["guard._LOOKUP_STREAMS = 2", "lookup_stream.IDLE_SECONDS = 1e-3"]
)
def test_reads_go_on_when_a_shard_refuses_or_ends_streams(connect, start_with, change):
    cpp = connect(start_with(change).address, PS_TOKEN=READER)
    for _ in range(5):
        assert cpp.read("get", {"t": [1]}, threads=80)["t"]["values"] == 7


def test_an_answer_that_came_too_late_is_not_given_to_the_next_read(connect, shared_server, client):
    rows = fill(client, schemas=POOLABLE[:1])["tables.user"]
    with Proxy(shared_server.port) as proxy:
        cpp = connect(proxy.address, PS_MODEL=client.model)
        cpp.read("get", {"user": IDS})
        proxy.stall()
        with pytest.raises(CppError, match="DEADLINE_EXCEEDED"):
            cpp.read("get", {"user": IDS[:5]}, timeout=0.2)
        proxy.resume()
        assert np.array_equal(cpp.read("get", {"user": IDS[5:10]})["user"]["values"], rows[5:10])


def test_tls_tokens_and_bad_settings(connect, start_server, tmp_path):
    secrets = Secrets(tmp_path / "secrets", "ps.example")
    server, folder = start_server(*secrets.server_flags(mutual=True)), secrets.folder
    with Client(server.address, credentials=secrets.credentials(mutual=True)) as python:
        rows = fill(python, schemas=POOLABLE[:1])["tables.user"]
    (folder / "token").write_text(f"\ufeff{secrets.tokens['read']}\r\n", encoding="utf-8")
    (folder / "empty").touch()
    good = {
        "PS_TOKEN_FILE": folder / "token",
        "PS_TLS_CA": folder / "ca.pem",
        "PS_TLS_CERT": folder / "client.pem",
        "PS_TLS_KEY": folder / "client.key",
        "PS_TLS_SERVER_NAME": "ps.example",
    }
    got = connect(server.address, **good).read("get", {"user": IDS})
    assert np.array_equal(got["user"]["values"], rows)

    unreachable = "UNAVAILABLE|DEADLINE_EXCEEDED"
    for changes, message in [
        ({"PS_TOKEN_FILE": ""}, "UNAUTHENTICATED"),
        ({"PS_TOKEN": "not-the-token-of-any-role"}, "UNAUTHENTICATED"),
        ({"PS_TOKEN": "two\nlines"}, "INVALID.*one line"),
        ({"PS_TLS_CA": Secrets(tmp_path / "others").folder / "ca.pem"}, unreachable),
        ({"PS_TLS_CA": folder / "token"}, unreachable),
        ({"PS_TLS_SERVER_NAME": "other.example"}, unreachable),
        ({"PS_TLS_CERT": "", "PS_TLS_KEY": ""}, unreachable),
        ({"PS_TLS_KEY": ""}, "INVALID.*both cert and key"),
        ({"PS_TLS_CA": folder / "absent"}, "INVALID.*absent': No such file"),
        ({"PS_TLS_CA": folder / "empty"}, "INVALID.*it is empty"),
        ({"PS_TLS": "maybe"}, "INVALID.*must be 1 or 0"),
        ({"PS_ADDRESS": f"{server.address},"}, "INVALID.*not HOST:PORT"),
        ({"PS_ADDRESS": f"http://{server.address}"}, "INVALID.*not HOST:PORT"),
    ]:
        with pytest.raises(CppError, match=message):
            connect(server.address, 0.5 if message == unreachable else 60, **good | changes)


def test_a_token_goes_beyond_loopback_in_the_clear_only_if_told_to(connect, client):
    rows = fill(client, schemas=POOLABLE[:1])["tables.user"]
    settings = {"PS_TOKEN": "t" * 16, "PS_MODEL": client.model}
    seemingly_remote = f"ipv4:{client.address}"  # a spelling of gRPC's for the same loopback port
    with pytest.raises(CppError, match=r"INVALID.*without TLS.*PS_INSECURE=1"):
        connect(seemingly_remote, **settings)
    for address, insecure in ((seemingly_remote, 1), (client.address, 0)):
        got = connect(address, PS_INSECURE=insecure, **settings).read("get", {"user": IDS})
        assert np.array_equal(got["user"]["values"], rows)


@pytest.mark.parametrize("status", [403, 404])
def test_a_read_outlasts_a_proxys_refusals(connect, shared_server, client, status):
    rows = fill(client, schemas=POOLABLE[:1])["tables.user"]
    with Gateway(shared_server.port) as gateway, ThreadPoolExecutor() as pool:
        cpp = connect(gateway.address, PS_MODEL=client.model)
        gateway.refuse({":status": status})
        waiting = pool.submit(cpp.read, "get", {"user": IDS})
        wait_until(lambda: waiting.done() or gateway.refusals > 1)
        gateway.admit()
        assert np.array_equal(waiting.result()["user"]["values"], rows)


def test_a_read_outlasts_new_tokens_and_certificates(connect, start_server, tmp_path):
    for name in ("server", "new"):
        secret_files.create(tmp_path / name, [], 1)
    served, own = tmp_path / "server", shutil.copytree(tmp_path / "server", tmp_path / "client")
    files = {"tls-cert": "tls.crt", "tls-key": "tls.key", "token-file": "tokens"}
    server = start_server(*(f"--{flag}={served / name}" for flag, name in files.items()))
    credentials = Credentials(token_file=own / "write.token", ca=own / "ca.crt")
    with Client(server.address, credentials=credentials) as python:
        rows = fill(python, schemas=POOLABLE[:1])["tables.user"]
    cpp = connect(server.address, PS_TOKEN_FILE=own / "read.token", PS_TLS_CA=own / "ca.crt")
    cpp.read("get", {"user": IDS})
    shutil.copytree(tmp_path / "new", served, dirs_exist_ok=True)
    wait_until(lambda: "reloaded the tokens" in server.log_path.read_text())
    with pytest.raises(CppError, match=r"transient.*no longer accepts the token"):
        cpp.read("get", {"user": IDS}, timeout=2)
    server.stop()  # so that the client must check the new certificate
    server.start()
    shutil.copytree(tmp_path / "new", own, dirs_exist_ok=True)
    assert np.array_equal(cpp.read("get", {"user": IDS})["user"]["values"], rows)


def test_a_model_that_has_moved_fails_with_its_new_address(python, cpp, shared_server):
    fill(python, schemas=POOLABLE[:1])
    Inspector(python).text("move", "--yes", "--to", shared_server.address)
    said = f"^FAILED_PRECONDITION: .*has moved to the fleet at {shared_server.address}"
    with pytest.raises(CppError, match=said):
        cpp.read("get", {"user": IDS})
