from herder.wire.herder_service import WorkerCapabilities


def test_capabilities_survive_the_wire():
    capabilities = WorkerCapabilities(embeds=True, constraints=frozenset({"regex", "grammar"}), block_size=16)
    assert WorkerCapabilities.decode(capabilities.encode()) == capabilities


def test_a_message_from_another_release_is_read():
    assert WorkerCapabilities.decode(b'{"embeds":true,"new":{"a":1}}') == WorkerCapabilities(embeds=True)
