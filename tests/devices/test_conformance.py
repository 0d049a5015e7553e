"""The one conformance suite, on the CPU, the virtual device and any real accelerator present."""

import functools

import pytest

from rankwise.config.settings import Settings
from rankwise.devices.capability_names import CAPABILITY_NAMES, NAMES_BY_TOPIC
from rankwise.doctor.examination import PROBES, probe
from rankwise.session.device_choice import AUTO, choose

ON_EVERY_DEVICE = {
    *(set(NAMES_BY_TOPIC["collectives"]) - {"all_gather_uneven", "all_to_all"}),
    *("p2p", "batch_p2p", "sum", "product", "min", "max"),
    *("float64", "float32", "float16", "bfloat16", "complex64", "int64", "int32", "int8", "uint8", "bool"),
    *("autocast", "rng_state", "stager_shares"),
}
ON_EVERY_ACCELERATOR = {*NAMES_BY_TOPIC["device"], "all_to_all", "avg", "stager_pins"}


@functools.cache
def capabilities_of(name):
    device = choose(name, 1, Settings()).device
    if name == AUTO and not device.is_real:
        pytest.skip("this machine has no accelerator")
    return probe(device, min(2, device.count))


def lacking(capabilities, names):
    allowed = ("works",) if capabilities.ranks > 1 else ("works", "untested")
    return {name: str(capabilities[name]) for name in names if capabilities[name].support not in allowed}


def test_every_name_has_a_probe_and_is_in_the_manual(pytestconfig):
    manual = (pytestconfig.rootpath / "docs" / "devices.md").read_text()
    assert [name for name in CAPABILITY_NAMES if f"`{name}`" not in manual] == []
    assert sorted(PROBES) == sorted(CAPABILITY_NAMES)


@pytest.mark.parametrize("device", ["cpu", "virtual", pytest.param(AUTO, id="real")])
def test_the_device_conforms(device):
    required = ON_EVERY_DEVICE if device == "cpu" else ON_EVERY_DEVICE | ON_EVERY_ACCELERATOR
    assert lacking(capabilities_of(device), required) == {}


def test_the_cpu_is_not_taken_for_an_accelerator_and_gloo_is_caught_corrupting():
    capabilities = capabilities_of("cpu")
    assert {capabilities[name].support for name in ("accelerator", "streams", "pin_memory")} == {
        "unsupported"
    }
    assert capabilities["non_dense_all_reduce"].support == "wrong"


def test_the_virtual_device_shows_that_torch_drops_the_pin_flag():
    capabilities = capabilities_of("virtual")
    assert capabilities["torch_stager_pins"].support == "wrong"
    assert capabilities["torch_stager_shares"].support == "works"
    assert capabilities["non_dense_p2p"].support == "unsupported"


@pytest.mark.parametrize("size", [1, 3])
def test_the_probes_are_right_at_other_world_sizes(size):
    names = sorted(ON_EVERY_DEVICE | {"p2p_tags", "p2p_any_source", "bxor", "non_dense_all_gather"})
    capabilities = probe(choose("cpu", size, Settings()).device, size, {name: PROBES[name] for name in names})
    assert lacking(capabilities, names) == {}
    assert capabilities["p2p"].support == ("works" if size > 1 else "untested")
