"""Installing the new modules preserves hooks and sharing, and is rolled back if `example` then fails."""

import pytest
import torch
import torch.nn.functional as F
from support.conversion import convert_model, ignore_conversion_warnings
from torch import nn

pytestmark = [ignore_conversion_warnings, pytest.mark.usefixtures("reference_backend")]


def test_conversion_preserves_parameters_hooks_and_sharing_and_is_idempotent():
    conv = nn.Conv2d(2, 2, 3, 2, 1)
    weight = conv.weight
    sizes = []
    handle = conv.register_forward_hook(lambda _, args, y: sizes.append(y.shape[2:]))
    conv.register_full_backward_hook(
        lambda _, grad_input, grad_output: sizes.append(grad_output[0].shape[2:])
    )
    model = nn.Sequential(conv, conv).eval()
    assert list(convert_model(model).replaced) == ["0", "1"]

    model(torch.zeros(1, 2, 7, 8, requires_grad=True)).sum().backward()
    assert sizes == [(4, 4), (2, 2), (2, 2), (4, 4)]
    handle.remove()
    model(torch.zeros(1, 2, 7, 8))
    assert len(sizes) == 4
    assert [module.training for module in model.modules()] == [False] * 4
    assert model[0] is model[1]
    assert model[1].conv.weight is weight

    second_report = convert_model(model, example=torch.zeros(1, 2, 8, 8))
    assert second_report.replaced == second_report.left == {}


class ModelWithDirectAccess(nn.Module):
    """Uses `middle` or `pool` in a way that its replacement does not support, as selected by `usage`."""

    def __init__(self, usage):
        super().__init__()
        self.usage = usage
        self.first, self.middle, self.last = (nn.Conv2d(1, 1, 3, 2, 1) for _ in range(3))
        self.pool = nn.MaxPool2d(2)
        middle = self.middle
        self.closure = lambda x: middle(x)

    def forward(self, x):
        x = self.pool(self.first(x))
        if self.usage == "weight":
            return self.last(F.conv2d(x, self.middle.weight, None, 2, 1))
        if self.usage == "closure":
            return self.last(self.closure(x))
        return self.last(self.middle(x)) * self.pool.dilation


@pytest.mark.parametrize(
    ("usage", "name", "cause"),
    [
        ("weight", "middle", "has no weight"),
        ("closure", "middle", "closure"),
        ("dilation", "pool", "dilation"),
    ],
)
def test_conversion_is_rolled_back_if_example_fails(usage, name, cause):
    model, x = ModelWithDirectAccess(usage), torch.randn(1, 1, 32, 32)
    hooked_modules = []
    model.first.register_forward_hook(lambda module, args, y: hooked_modules.append(module))
    original_repr = repr(model)
    expected = model(x)
    with pytest.raises(ValueError, match=f"example fails once {name} is converted: .*{cause}"):
        convert_model(model, example=x)
    assert repr(model) == original_repr
    assert torch.equal(model(x), expected)
    assert hooked_modules[-1] is model.first
    convert_model(model, lambda site: None if site.name == name else "wavelet", example=x)
    assert model(x).shape == expected.shape
