"""The EnKF on a long tube: the time of a step, memory, and how honest its error bars are."""

import resource
import sys
from time import process_time

import numpy as np

import idaes_estim as ie
from benchmarks.compilation import tube

STEPS, SENSORS, NOISE = 12, 10, 1e-3


def main(cells: int) -> None:
    m, started = tube(cells), process_time()
    places = {f"c{i}": i for i in range(cells // SENSORS // 2, cells, cells // SENSORS)}
    hidden = {f"c{i}": i for i in range(0, cells, cells // 50) if f"c{i}" not in places}
    m.del_component(m.plant)
    m.plant = ie.PlantModel(
        inputs={"feed": m.feed},
        measured={tag: m.c[:, i] for tag, i in places.items()},
        inferred={tag: m.c[:, i] for tag, i in hidden.items()},
        sample_time=1.0,
    )
    m.enkf = ie.EnKF(plant=m.plant, measurement_noise=dict.fromkeys(places, NOISE))
    estimator, random = m.enkf.session().estimator, np.random.default_rng(1)
    print(f"compiling and setting up: {process_time() - started:.1f} s")
    model, prior, noise = estimator.model, estimator.prior, estimator.process_noise
    truth, times, errors = prior.point.moved_to(prior.sample(random, 1)[0]), [], []
    for _ in range(STEPS):
        truth = model.step(truth, truth.u, 1.0, 1e-6)
        truth = truth.moved_to(truth.x + noise.loading(truth) @ noise.distribution.sample(random, 1)[0])
        values = dict(zip(model.tags.outputs, model.tags.readout.values(truth)[1], strict=True))
        started = process_time()
        estimate = m.enkf.step(
            u_prev={"feed": 1.0}, y={tag: random.normal(values[tag], NOISE) for tag in places}
        )
        times.append(process_time() - started)
        errors.append([(estimate[tag] - values[tag]) / estimate.std(tag) for tag in hidden])
    print(
        f"step: median {np.median(times):.2f} s, first {times[0]:.2f} s, longest later {max(times[1:]):.2f} s"
    )
    print(f"NEES of the hidden cells: {np.square(errors).mean():.2f}; last status: {estimate.status}")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5000)
