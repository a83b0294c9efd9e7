"""ResNet-50 with its real weights loses no more than the recipe itself does."""

import pytest
import torch
import transformers
from emulation import kl_divergence, with_rounded_convolutions

import tvm_fp8 as fp8

NAME, MOST = "microsoft/resnet-50", 1.15


def photographs():
    """The three that scikit-learn and matplotlib ship."""
    from matplotlib import cbook, image
    from sklearn.datasets import load_sample_images

    return [*load_sample_images().images, image.imread(cbook.get_sample_data("grace_hopper.jpg"))]


def crops_of(pictures):
    """So many, since a few crops whose class is in doubt make most of a divergence."""
    crops, random = [], torch.Generator().manual_seed(0)
    for nth in range(384):
        picture = torch.tensor(pictures[nth % 3]).permute(2, 0, 1)
        side = int(torch.randint(160, 420, (), generator=random))
        top, left = (int(torch.randint(size - side, (), generator=random)) for size in picture.shape[1:])
        crop = picture[None, :, top : top + side, left : left + side]
        crops.append(torch.nn.functional.interpolate(crop, (224, 224), mode="bilinear", antialias=True))
    return torch.cat(crops)


@pytest.mark.slow
@pytest.mark.hub
@torch.no_grad()
def test_the_error_is_that_of_the_recipe(device, target):
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    x = (crops_of(photographs()) / 255 - mean) / deviation
    original = transformers.ResNetForImageClassification.from_pretrained(NAME).eval()
    model = fp8.compile_model(original, target=target, example_inputs={"pixel_values": x[:2]}, progress=False)
    emulation = with_rounded_convolutions(original, [x.name for x in model.report.layers if x.quantized])
    exact, emulated = (
        torch.cat([each(part).logits for part in x.split(16)]) for each in (original, emulation)
    )
    got = kl_divergence(exact, torch.cat([model(part.to(device)).cpu() for part in x.split(64)]))
    allowed = kl_divergence(exact, emulated)
    print(f"{NAME} on {device}: {got / allowed:.3f} times {allowed:.5f}")
    assert got <= MOST * allowed
