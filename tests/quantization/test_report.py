import fnmatch

import pytest
from rich.console import Console

from tvm_fp8.quantization.report import Layer, Report

DONE = "float8_e4m3fn, weights by row, activations by row"
PARTS = "self_attn.q_proj", "self_attn.k_proj", "self_attn.o_proj", "mlp.fc1", "mlp.down_proj"
# As the first release stored them.
LANGUAGE_MODEL = {"tokens": 4096, "perplexity_original": 20.0, "perplexity_fp8": 20.2}
LANGUAGE_MODEL |= {"perplexity_change": 0.01, "top1_agreement": 0.95, "kl_divergence": 0.004}
ENCODER = {"passages": 64, "cosine_mean": 0.999, "cosine_min": 0.998}


def decoder(depth):
    layers = [
        Layer(
            f"model.layers.{index}.{part}", True, DONE, (64, 64), 2000, 1000, 0.02, (index + 1) * 10.0**-rank
        )
        for index in range(depth)
        for rank, part in enumerate(PARTS)
    ]
    layers += [
        Layer(f"lv{index}", False, "the second operand is computed at run time") for index in range(depth)
    ]
    return (*layers, Layer("lm_head", False, "the output head is left alone", (99, 64)))


def on_a_screen(report):
    console = Console(width=80, color_system=None)
    with console.capture() as capture:
        console.print(report)
    return capture.get().splitlines()


def test_repeated_layers_are_one_row_whose_name_is_their_pattern():
    report = Report(decoder(80), LANGUAGE_MODEL)
    lines = on_a_screen(report)
    assert len(lines) <= 16 and "400 of 481 matmuls quantized, 400.0 kB saved" in lines
    assert [line.split()[0] for line in lines[1:6]] == [f"model.layers.*.{part}" for part in PARTS]
    pattern, *numbers = lines[1].split()
    assert " ".join(numbers) == "80 64 x 64 80.0 kB 2.00% 8.0e+01"
    assert len(fnmatch.filter([layer.name for layer in report.layers], pattern)) == 80
    assert "1 left wide (lm_head): the output head is left alone" in lines
    assert "20.20 in FP8 (+1.00%)" in str(report)


def test_the_full_table_has_every_layer():
    report = Report(decoder(12), ENCODER)
    lines = f"{report:full}".splitlines()
    assert sorted(line.split()[0] for line in lines[1:-3]) == sorted(layer.name for layer in report.layers)
    assert "0.9990 on average" in lines[-1] and f"{report}" == str(report)
    with pytest.raises(ValueError, match="only format is 'full'"):
        format(report, "wide")


def test_a_model_in_which_nothing_repeats_still_fits():
    names = [chr(97 + index // 26) + chr(97 + index % 26) for index in range(100)]
    layers = [Layer(name, True, DONE, (8, 8), 0, 64, 0.02) for name in names]
    layers += [Layer(f"[{name}]", False, f"excluded by {name!r}") for name in names]
    quality = ENCODER | {
        f"{name}.{key}": value - index / 1000 * (key != "passages")
        for index, name in enumerate(names)
        for key, value in ENCODER.items()
    }
    lines = on_a_screen(Report(tuple(layers), quality))
    assert len(lines) <= 25 and "The full report has 90 more." in lines
    assert [line[:2] for line in lines if "Cosine" in line] == [names[0], names[-1], names[-2]]
    assert "100 of 200 matmuls quantized, -6.4 kB saved" in lines and "0 of 0" in str(Report(()))
