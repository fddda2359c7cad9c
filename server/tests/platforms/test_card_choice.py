"""Which Gaudi card a rank takes. Every command and `LLM` opens its device through `prepare_device`."""

import os
from unittest import mock

import pytest

from gaudi import run_on_card
from tgi_server.config.config import Config
from tgi_server.config.parallel import SINGLE_RANK, ParallelLayout
from tgi_server.platforms.rank_binding import choose_gaudi
from tgi_server.protocol.errors import ConfigError

VISIBLE = "HABANA_VISIBLE_MODULES"


def module_of(variables, rank_info=SINGLE_RANK, **settings):
    with mock.patch.dict(os.environ, variables, clear=True):
        choose_gaudi(rank_info, Config.from_settings(model_id="m", **settings))
        return os.environ.get("HLS_MODULE_ID")


@pytest.mark.parametrize(
    ("variables", "module"),
    [
        ({VISIBLE: "5"}, "5"),
        ({VISIBLE: " 6, 7"}, "6"),
        ({VISIBLE: "6,7", "HLS_MODULE_ID": "7"}, "7"),
        ({VISIBLE: "6,7", "HLS_MODULE_ID": "0"}, "6"),
        ({VISIBLE: "all"}, None),
        ({}, None),
    ],
)
def test_one_rank_takes_a_listed_module(variables, module):
    assert module_of(variables) == module


def test_ranks_and_device_ids_keep_to_the_listed_modules():
    rank_infos = ParallelLayout(tensor=2).rank_infos(0)
    assert [module_of({VISIBLE: "6,6,7"}, rank_info) for rank_info in rank_infos] == ["6", "7"]
    assert module_of({VISIBLE: "6,7"}, device_ids=(7,)) == "7"
    with pytest.raises(ConfigError, match=f"--device-ids names 0, and {VISIBLE} allows only 6, 7"):
        module_of({VISIBLE: "6,7"}, device_ids=(0,))


@pytest.mark.parametrize("text", ["4-7", ",", "none"])
def test_a_list_that_cannot_be_read_is_refused(text):
    with pytest.raises(ConfigError, match=VISIBLE):
        module_of({VISIBLE: text})


def module_seen_by_the_bridge():
    from tgi_server.platforms.selection import prepare_device

    prepare_device(Config.from_settings(model_id="m"))
    from habana_frameworks import autoload

    return autoload().get("HLS_MODULE_ID")


def test_the_module_is_chosen_before_the_bridge_loads():
    assert run_on_card(module_seen_by_the_bridge, variables={VISIBLE: "4,5"}, count=8) == "4"
