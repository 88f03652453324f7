"""Text keys that change after a model was first mirrored, or after it has moved."""

from tests.support.inspecting import Inspector, fill


def test_a_mirror_follows_keys_that_are_set_replaced_and_dropped(here, there):
    def mirrored(snapshot):
        here.create_snapshot(snapshot)
        Inspector(here).text("mirror", "--to", there.address)
        return there.get_keys("t", [1, 2])

    fill(here, "t", [1, 2])
    assert mirrored("none") == [None, None]
    here.set_keys("t", [1], ["a"])
    assert mirrored("set") == ["a", None]
    here.set_keys("t", [2], ["a"], replace=True)
    assert mirrored("replaced") == [None, "a"]
    here.drop_table("t#keys")
    assert mirrored("dropped") == [None, None]


def test_keys_move_with_their_model_and_can_be_set_there(here, there):
    fill(here, "t", [1, 2], step=3)
    here.set_keys("t", [1], ["a"])
    Inspector(here).text("move", "--to", there.address, "--yes")
    here.set_keys("t", [2], ["b"])
    assert there.get("t", keys=["a", "b"]).ids.tolist() == [1, 2]
    assert (there.progress().step, there.progress().settled) == (3, True)
