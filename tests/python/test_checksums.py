import pytest
import torch

from paceline.torch._checksums import checksum_of


def swap_two(weights, apart):
    weights.view(-1)[[0, apart]] = weights.view(-1)[[apart, 0]]


EDITS = {
    "negate": lambda weights: weights.neg_(),
    "reverse the rows": lambda weights: weights.copy_(weights.flip(0)),
    "transpose": lambda weights: weights.copy_(weights.T.clone()),
    "change the last": lambda weights: weights[-1, -1].add_(1),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("side", [4, 64, 1018])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_changes_the_checksum(edit, side, dtype):
    weights = torch.randn(side, side, generator=torch.Generator().manual_seed(0)).to(dtype)
    before = checksum_of([weights])
    EDITS[edit](weights)
    assert checksum_of([weights]) != before


def test_so_does_swapping_the_first_number_with_any_other():
    weights = torch.arange(1100.0)
    checksums = {checksum_of([weights])}
    for apart in range(1, len(weights)):
        swap_two(swapped := weights.clone(), apart)
        checksums.add(checksum_of([swapped]))
    assert len(checksums) == len(weights)


def test_the_layout_in_memory_does_not():
    weights = torch.arange(8 * 9 * 5 * 5.0).view(8, 9, 5, 5)
    with_gaps = torch.stack([weights, weights], -1)[..., 0]
    layouts = (weights, weights.to(memory_format=torch.channels_last), with_gaps)
    assert len({checksum_of([each, torch.empty(0)]) for each in layouts}) == 1
