"""Threads follow the cores that a process may use, and not the host's or the model's size."""

import os

import psutil
import pytest

import graphbuilder as gb
from graphbuilder.util import cores
from tests.support import tiny


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({"jobs/cpu.max": "300000 100000", "jobs/one/cpu.max": "max 100000"}, 3),
        ({"jobs/one/cpu.max": "50000 100000"}, 1),
        ({"cpu/old/cpu.cfs_quota_us": "250000", "cpu/old/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/old/cpu.cfs_quota_us": "-1", "cpu/old/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_the_default_follows_affinity_physical_cores_and_quotas(tmp_path, monkeypatch, files, expected):
    siblings = {
        f"cpus/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 64},{cpu % 64 + 64}" for cpu in range(128)
    }
    for name, text in (files | siblings | {"cgroup": "3:cpu:/old\n0::/jobs/one"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    for name, path in {"_CPUS": "cpus", "_CGROUPS": "cgroup", "_CGROUP_ROOT": ""}.items():
        monkeypatch.setattr(cores, name, tmp_path / path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {*range(8), *range(64, 72)})
    assert cores.usable_cores() == expected


@pytest.mark.parametrize("options", [{"tp": 2}, {"ulysses": 2}, {"ring": 2}], ids=str)
@pytest.mark.slow
def test_threads_do_not_grow_with_the_layers(tmp_path, options):
    def threads(layers):
        oracle = tiny.make_model("llama", **tiny.CONFIGS["llama"][1] | {"num_hidden_layers": layers})
        oracle.save_pretrained(tmp_path / "source")
        folder, before = (
            gb.build(tmp_path / "source", tmp_path / "out", force=True, **options),
            psutil.Process().threads(),
        )
        with gb.load(folder, threads=3, kernels="stock") as model:
            assert (
                tiny.relative_error(model.start().feed([[1, 2, 3]])[0], tiny.logits(oracle, [1, 2, 3])[-1])
                < 1e-4
            )
            return len({each.id for each in psutil.Process().threads()} - {each.id for each in before})

    assert threads(8) <= threads(4)
