"""The option `rdma`, as far as it shows without a card."""

import re
from types import SimpleNamespace

import pytest
import torch

import paceline
from paceline._options import Role, near_current_gpu


@pytest.mark.parametrize(
    ("rdma", "complaint"),
    [
        ("mlx5_0", "rdma is 'mlx5_0', but must be a dict"),
        ({"card": "mlx5_0"}, "rdma has no setting 'card'"),
        ({"traffic_class": "106"}, "rdma.traffic_class cannot be '106'"),
        ({"traffic_class": True}, "rdma.traffic_class cannot be True"),
        ({"all_cards": 1}, "rdma.all_cards cannot be 1"),
        ({"traffic_class": 256}, "rdma.traffic_class is '256', but it must be a whole number from 0 to 255"),
        ({"near": "cuda:0"}, "it must be a PCI address"),
    ],
)
def test_a_bad_setting_is_named(rdma, complaint):
    with pytest.raises(paceline.InputError, match=re.escape(complaint)):
        paceline.Worker(rdma=rdma)


def test_a_variable_counts_only_for_what_is_unset(monkeypatch):
    monkeypatch.setenv("PACELINE_RDMA_SERVICE_LEVEL", "high")
    with pytest.raises(paceline.InputError, match="PACELINE_RDMA_SERVICE_LEVEL is 'high'"):
        paceline.Worker()
    paceline.Worker(rdma={"service_level": 3, "cards": "mlx5_0:1", "all_cards": True}).close()


def test_the_current_gpu_is_the_default_of_near(monkeypatch):
    assert near_current_gpu(Role()).rdma == {}
    gpus = [None, SimpleNamespace(pci_domain_id=1, pci_bus_id=59, pci_device_id=0)]
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)
    assert near_current_gpu(Role(rdma={"cards": "a"})).rdma == {"cards": "a", "near": "0001:3b:00.0"}
    assert near_current_gpu(Role(rdma={"near": "0000:01:00.0"})).rdma == {"near": "0000:01:00.0"}
