"""Lists two sources on nodes, ends one node, and then reads both."""

import sys
from dataclasses import replace

import psutil

from ray_reshard.core.errors import ReshardError
from ray_reshard.running import reaching
from ray_reshard.storage.urls import locate

address, covered, lone, node, original = sys.argv[1:]
NAME = "rank-00001.safetensors"
with reaching([covered, lone], address):
    replicated, single = (
        store.stat(f"{url}/{NAME}") for store, url in map(locate, (covered, lone))
    )
    for process in [*psutil.Process(int(node)).children(recursive=True), psutil.Process(int(node))]:
        process.kill()
    lost_first = replace(replicated, copies=replicated.copies[::-1])
    with open(f"{original}/{NAME}", "rb") as file:
        print(replicated.read_all() == lost_first.read_all() == file.read())
    try:
        single.read_all()
    except ReshardError as error:
        print(error)
