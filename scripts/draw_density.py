"""Train an experiment on two continuous variables, and draw its density, samples and marginals.

python scripts/draw_density.py configs/rings.yaml [KEY=VALUE ...]
"""

import argparse
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

import squnitary as sq
from squnitary import experiments

PICTURES = Path(__file__).parents[1] / "docs" / "pictures"
GRID = 200
POINTS = 3000


def draw(model: sq.Model | sq.Mixture, rows: np.ndarray) -> Figure:
    """The rows, (rows, 2), beside the model's density, samples and marginals."""
    low, high = np.quantile(rows, [0, 1])
    line = np.linspace(low, high, GRID)
    plane = np.stack(np.meshgrid(line, line), axis=-1).reshape(-1, 2)
    density = np.exp(model.log_prob(plane)).reshape(GRID, GRID)
    samples = np.asarray(model.sample(jax.random.key(0), POINTS))

    figure = Figure(figsize=(12, 3), layout="constrained")
    panels = figure.subplot_mosaic([["data", "density", "samples", name] for name in "xy"])
    for name, points in [("data", rows[:POINTS]), ("samples", samples)]:
        panels[name].scatter(*points.T, s=2, linewidths=0)
    panels["density"].pcolormesh(line, line, density, cmap="magma")
    titles = {"data": "held-out data", "density": "learned density", "samples": "exact samples"}
    for name, title in titles.items():
        panels[name].set(title=title, xlim=(low, high), ylim=(low, high), aspect="equal")
    for variable, name in enumerate("xy"):
        log_p = model.log_marginal(np.stack([line, line], axis=1), np.arange(2) == variable)
        panels[name].hist(rows[:, variable], 60, density=True, color="lightgrey")
        panels[name].plot(line, np.exp(log_p))
        panels[name].set(ylabel=f"p({name})", xlim=(low, high))
    panels["x"].set_title("exact marginals")
    return figure


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="the YAML file")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--picture", type=Path, help="by default docs/pictures/NAME.png")
    options = parser.parse_intermixed_args(arguments)
    config = experiments.load(options.config, options.overrides)
    data = experiments.load_dataset(config.data)
    held_out = data.test or data.validation
    if data.num_variables != 2 or held_out is None:
        parser.error("the experiment needs two variables, and test or validation rows")
    experiments.use_compilation_cache()
    metrics = experiments.run(config)
    model = sq.load(Path(str(config.output), "model.npz").expanduser())
    picture = options.picture or PICTURES / f"{options.config.stem}.png"
    picture.parent.mkdir(parents=True, exist_ok=True)
    draw(model, held_out.read()).savefig(picture, dpi=100)
    print(f"{metrics['parameters']:,} parameters, test {metrics['test']}\nDrawn in {picture}")


if __name__ == "__main__":
    main()
