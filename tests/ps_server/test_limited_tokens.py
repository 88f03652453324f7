"""Tokens that are limited to some models."""

import grpc
import pytest

from ps_client import Client, Credentials, errors
from ps_core.v1 import service_pb2 as rpc
from ps_core.v1.service_pb2_grpc import TrainingParameterServerServiceStub
from ps_server.rpc.access import models_of
from ps_server.rpc.guard import MODEL_FREE
from ps_server.rpc.tokens import Role, Tokens
from tests.support.servers import ServerProcess
from tests.support.tables import Mirror, contents, put_once, random_rows

METHODS = rpc.DESCRIPTOR.services_by_name["TrainingParameterServerService"].methods
ROOT, ADS, MIXED = (letter * 16 for letter in "ram")
TOKENS = f"""
admin:{ROOT}
admin(ads-*, the feed):{ADS}, write(search):{MIXED}
read:{MIXED}
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limited")
    (folder / "tokens").write_text(TOKENS)
    server = ServerProcess(folder / "data", "--token-file", folder / "tokens").start()
    for model in ("default", "search", "ads-old"):
        with connect(server, model, ROOT) as client:
            client.create_table("t", dim=4)
    yield server
    server.kill()


def connect(server, model, token):
    return Client(server.address, model, credentials=Credentials(token=token))


def bearer(token):
    return [("authorization", f"Bearer {token}")]


def naming(message, model):
    """The request with its first `model` field set, or None if it has no such field."""
    if "model" in message.DESCRIPTOR.fields_by_name:
        message.model = model
        return message
    for name in {"hello", "selection"} & set(message.DESCRIPTOR.fields_by_name):
        getattr(message, name).model = model
        return message
    if "reports" in message.DESCRIPTOR.fields_by_name:
        message.reports.add(model="ads-1")
        message.reports.add(model=model)
        return message
    return None


def is_denied(server, method, request):
    with grpc.insecure_channel(server.address) as channel:
        call = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
        answers = call(iter([request.SerializeToString()]), metadata=bearer(ADS), timeout=60)
        try:
            next(answers, None)
        except grpc.RpcError as error:
            return error.code() == grpc.StatusCode.PERMISSION_DENIED
        return False


@pytest.mark.parametrize("method", list(METHODS), ids=lambda method: method.name)
def test_every_call_is_limited_to_the_tokens_models(shared, method):
    request = getattr(rpc, method.input_type.name)
    if naming(request(), "any") is None or method.name in MODEL_FREE:
        assert is_denied(shared, method, request()) == (method.name not in MODEL_FREE)
        return
    denied = [is_denied(shared, method, naming(request(), m)) for m in ("ads-1", "search", "")]
    assert denied == [False, True, True]


def test_a_request_without_its_hello_concerns_the_default_model():
    assert list(models_of(rpc.DeleteEmbeddingsRequest(table="t"))) == ["default"]


def test_a_request_with_an_empty_list_of_models_is_denied(shared):
    (witness,) = (method for method in METHODS if method.name == "Witness")
    assert is_denied(shared, witness, rpc.WitnessRequest())


def test_a_team_releases_its_model_on_a_fleet_and_lists_no_other(start_fleet, tmp_path):
    (tmp_path / "tokens").write_text(TOKENS)
    shard, _ = start_fleet([1, 1], "--token-file", tmp_path / "tokens")
    with connect(shard, "search", ROOT) as other, connect(shard, "ads-1", ADS) as team:
        for client in (other, team):
            client.create_table("t", dim=4)
            expected = put_once(client, "t", range(20), random_rows(20))
            client.create_snapshot("first")
        team.promote("first", "production")
        assert contents(team, "t", label="production") == expected
        assert [model.name for model in team.models()] == ["ads-1"]


def test_a_limited_token_writes_and_follows_its_own_model(shared):
    with connect(shared, "the feed", ADS) as client:
        client.create_table("t", dim=64)
        expected = put_once(client, "t", range(2000), random_rows(2000, 64))  # an announced batch
        assert Mirror().follow(client.subscribe(), 1).tables == {"t": expected}


def test_a_later_hello_of_a_stream_cannot_turn_to_another_model(shared):
    hellos = [
        rpc.WriteRequest(hello={"model": model, "run": "r", "writer": model, "protocol": 3})
        for model in ("ads-2", "search")
    ]
    with grpc.insecure_channel(shared.address) as channel:
        acks = TrainingParameterServerServiceStub(channel).Write(iter(hellos), metadata=bearer(ADS))
        assert not next(acks).lost
        with pytest.raises(grpc.RpcError, match="write role for model 'search'"):
            next(acks)


def test_stats_name_only_the_tokens_models(shared):
    with grpc.insecure_channel(shared.address) as channel:
        ask = TrainingParameterServerServiceStub(channel).GetStats
        request = rpc.GetStatsRequest(model="ads-old")
        limited, whole = (set(ask(request, metadata=bearer(t)).models) for t in (ADS, ROOT))
    assert "ads-old" in limited and whole - limited == {"default", "search"}


def test_each_entry_of_a_token_has_its_own_role(shared):
    with connect(shared, "search", MIXED) as own, connect(shared, "ads-old", MIXED) as other:
        own.create_table("u", dim=4)
        assert len(other.tables()) == 1
        with pytest.raises(errors.AccessDeniedError, match="write role for model 'ads-old'"):
            other.create_table("u", dim=4)


def test_a_token_file_that_is_cut_short_never_grants_more_models():
    text = f"read:{ROOT}\nadmin(ads-1, ads-2):{ADS}"
    for length in range(len(text) + 1):
        try:
            rights = Tokens(text[:length], "the file").find(f"Bearer {ADS}")
        except errors.InvalidInputError:
            continue
        assert (rights is not None) == (length == len(text))
    assert rights.covers(Role.ADMIN, "ads-2") and not rights.covers(Role.READ, "ads-3")
