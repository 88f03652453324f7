"""A shard's channel to its peers, under each kind of security."""

import asyncio
import shutil

import grpc
import pytest

from ps_core.v1 import service_pb2 as rpc
from ps_core.v1.service_pb2_grpc import TrainingParameterServerServiceStub
from ps_server.rpc.peers import open_peer
from ps_server.rpc.secrets import Secrets
from ps_server.state.membership import Membership
from ps_tools import secrets as secret_files
from tests.support import certificates
from tests.support.servers import make_fleet

FLAGS = {
    "cert": "--tls-cert",
    "key": "--tls-key",
    "client_ca": "--tls-client-ca",
    "token_file": "--token-file",
}


@pytest.fixture
def start_peer(tmp_path, started):
    """Starts shard 1 of two, and returns the fleet as shard 0 knows it."""

    def start(**files):
        flags = [f"{FLAGS[name]}={path}" for name, path in files.items()]
        shards = make_fleet(tmp_path, [1, 1], *flags)
        started.append(shards[1])
        shards[1].start()
        return Membership.parse(",".join(shard.address for shard in shards), 0)

    return start


def ask(membership, **files):
    async def call():
        channel, metadata = open_peer(Secrets(**files), membership, 1)
        async with channel:
            stub = TrainingParameterServerServiceStub(channel)
            return await stub.GetStats(rpc.GetStatsRequest(model="any"), metadata=metadata)

    return asyncio.run(call()).shard


def test_a_peer_answers_without_tls_to_a_token_for_all_models(start_peer, tmp_path):
    (tmp_path / "tokens").write_text(f"read(one):{'a' * 16}\nwrite:{'b' * 16}")
    files = {"token_file": tmp_path / "tokens"}
    assert ask(start_peer(**files), **files) == 1


@pytest.mark.parametrize("mutual", [False, True])
def test_a_peer_answers_over_tls_while_only_one_side_is_renewed(start_peer, tmp_path, mutual):
    def files(folder):
        names = {"cert": "tls.crt", "key": "tls.key", "token_file": "tokens"}
        names |= {"client_ca": "ca.crt"} if mutual else {}
        return {name: folder / file for name, file in names.items()}

    secret_files.create(old := tmp_path / "old", [], 1)
    new = shutil.copytree(old, tmp_path / "new")
    secret_files.renew(new, [], 1)
    secret_files.rotate_tokens(new)
    assert ask(start_peer(**files(old)), **files(new)) == 1


def test_a_chain_without_its_authority_trusts_the_same_certificate_or_the_flag(
    start_peer, tmp_path
):
    secret_files.create(folder := tmp_path / "secrets", [], 1)

    def bare_files(copy):
        shutil.copytree(folder, copy)
        leaf = (copy / "tls.crt").read_text().removesuffix((copy / "ca.crt").read_text())
        (copy / "tls.crt").write_text(leaf)
        return {"cert": copy / "tls.crt", "key": copy / "tls.key"}

    membership = start_peer(**(same := bare_files(tmp_path / "same")))
    secret_files.renew(folder, [], 1)
    other = bare_files(tmp_path / "other")
    assert ask(membership, **same) == ask(membership, **other, peer_ca=folder / "ca.crt") == 1
    with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        ask(membership, **other)


def test_a_certificate_may_name_the_fleet_and_not_its_hosts(start_peer, tmp_path):
    folder = certificates.Secrets(tmp_path / "secrets", "ps.example", loopback=False).folder
    files = {"cert": folder / "server.pem", "key": folder / "server.key"}
    assert ask(start_peer(**files), **files, peer_ca=folder / "ca.pem") == 1
