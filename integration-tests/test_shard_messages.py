"""The shard's .proto files, held to the field numbers recorded from each router's release."""

import pytest

from shard_driver import FACTS, recorded_file
from tgi_server.protocol import shard_wire


def wire_form(message):
    """What two sides must agree on. Names do not travel."""
    form = {}
    for field in message.fields:
        repeats = field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED
        values = field.enum_type and {value.name: value.number for value in field.enum_type.values}
        form[field.number, field.type, repeats, str(values)] = field.name.replace("length", "tokens")
        for path, name in wire_form(field.message_type).items() if field.message_type else ():
            form[(field.number, *path)] = name.replace("prefix_len", "cache_len")
    return form


@pytest.mark.parametrize("release", FACTS)
def test_every_recorded_field_has_its_number_and_type(release):
    methods = shard_wire.methods(FACTS[release]["package"].removeprefix("generate."))
    assert set(methods) == set(FACTS[release]["methods"])
    for name, method in methods.items():
        for kind, ours in zip(("Request", "Response"), method, strict=True):
            recorded = wire_form(recorded_file(release).message_types_by_name[name + kind])
            assert recorded.items() <= wire_form(ours.DESCRIPTOR).items()
            assert release != "3.3" or recorded == wire_form(ours.DESCRIPTOR)
