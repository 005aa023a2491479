"""The simulated networks, and the scenes on them that between them use every protocol that a simulation can."""

import functools

from pyucp.testing import SimulatedDevice, Simulation
from tests.field.scenes import FAMILIES, scene

device = functools.partial(SimulatedDevice, segment_size=30_000)

NETWORKS = {
    "sim": [device()],
    "rdma": [device(put=True, get=True)],
    "rails": [device(name, put=True, get=True) for name in ("one", "two")],
    "paired": [device("aux", bandwidth=1e8, latency=1e-4), device(put=True, get=True, connects_to_interface=False)],
    "matching": [device(tag_list_size=3)],
}

LENT = {"ZCOPY_THRESH": "0"}
SHORT_FIRST = {"BCOPY_THRESH": "100", "ZCOPY_THRESH": "inf"}
SPREAD = {"MAX_EAGER_RAILS": "2", "MAX_RMA_RAILS": "2"}

SCENES = [
    *(scene(family, "sim", **copying) for family in FAMILIES for copying in (SHORT_FIRST, LENT)),
    *(scene(family, "sim", "generic", by_listener=True) for family in FAMILIES),
    *(scene(family, "rails", **SPREAD) for family in ("tags", "am", "rma")),
    *(scene(family, "paired") for family in ("tags", "rma")),
    *(scene("tags", "matching", TM_THRESH="0", **copying) for copying in (SHORT_FIRST, LENT)),
    scene("tags", "sim", RNDV_THRESH="0"),
    scene("tags", "rdma", RNDV_SCHEME="put_zcopy"),
    scene("tags", "rails", RNDV_SCHEME="put_zcopy"),
    *(scene("tags", route, "device to plain", RNDV_FRAG_SIZE="host:90000") for route in ("sim",)),
    scene("tags", "rdma", "device to plain", RNDV_SCHEME="put_zcopy"),
    scene("tags", "rdma", "plain to device", RNDV_SCHEME="get_zcopy"),
    scene("tags", "rdma", "device", RNDV_SCHEME="put_ppln"),
    scene("rma", "rdma", "strided"),
]


def simulate(scene, seed, **options):
    return Simulation(seed, scene.config, devices=NETWORKS[scene.route], **options)
