"""The comparisons behind the accuracy tables in docs/figures.md.

From the repository's root: python -m benchmarks.estimators [STUDY ...]
"""

import sys

import idaes_estim as ie
from idaes_estim.blocks.methods import sibling
from idaes_estim.flowsheets import activated_sludge, williams_otto
from idaes_estim.studies.scenarios import random_steps
from tests import plants

FAMILY = {
    "EKF": "ekf",
    "UKF": "ukf",
    "AGS-EKF": "ags-ekf",
    "AGS-EKF (published)": "ags-ekf-published",
    "GSF": "gsf",
    "Particle filter": "particle-filter",
}


def outliers(std):
    return ie.GaussianMixture([0.92, 0.08], [0, 0], [std, 8 * std])


def skewed(std):
    return ie.GaussianMixture([0.7, 0.3], [0, 4 * std], [0.75 * std, 1.5 * std])


def family(first, labels=FAMILY, **changes):
    """Screening is off, so that the methods alone are compared."""
    first.construct()
    return {label: sibling(first, FAMILY[label], screening=False, **changes) for label in labels}


def on_each_sensor(block, shape):
    return {tag: shape(std) for tag, std in block.config.measurement_noise.items()}


def reactor(shape):
    fs = williams_otto.build().fs
    noise = on_each_sensor(fs.estimator, shape)
    field = family(fs.estimator, measurement_noise=noise)
    field["10,000 particles"] = sibling(field["EKF"], "particle-filter", n_particles=10_000)
    field["EKF, nominal noise"] = sibling(fs.estimator, "ekf", screening=False)
    field["EKF, nominal noise, screened"] = sibling(fs.estimator, "ekf")
    inputs = random_steps(fs.plant, williams_otto.INPUT_RANGES, 80, 20, seed=0)
    return ie.compare(field, inputs=inputs, initial="prior", runs=4, skip=20)


def sludge():
    fs = activated_sludge.build().fs
    field = family(fs.estimator, measurement_noise=on_each_sensor(fs.estimator, outliers))
    inputs = random_steps(fs.plant, activated_sludge.INPUT_RANGES, 80, 20, seed=0)
    return ie.compare(field, inputs=inputs, initial="prior", runs=6, skip=20)


def bad_guess(build, guess, steps):
    m, noise, spread = build()
    prior = {tag: ie.Gaussian(mean, spread) for tag, mean in guess.items()}
    field = family(ie.EKF(plant=m.plant, prior=prior, **noise))
    return ie.compare(field, runs=8, steps=steps, tags=list(guess))


def resting(true_noise):
    m = plants.ode(
        {"x": 1.0}, lambda v: {"x": -v["x"] / 2}, measured=["x"], bounds=(0, None), sample_time=0.1
    )
    noise = {"process_noise": {"x": 0.01}, "measurement_noise": {"x": 0.1}}
    field = family(ie.EKF(plant=m.plant, prior={"x": ie.Gaussian(1, 0.3)}, **noise))
    return ie.compare(field, runs=6, steps=400, process_noise=true_noise)


def hidden(initial):
    def rates(v):
        return {"x": -v["x"] / 2, "y": 1 + v["x"] - v["y"]}

    m = plants.ode({"x": 0.0, "y": 1.0}, rates, measured=["y"], bounds=(0, None), sample_time=0.1)
    prior = {"x": ie.Gaussian(0, 0.3), "y": ie.Gaussian(1, 0.3)}
    noise = {"process_noise": {"x": 0.01, "y": 0.01}, "measurement_noise": {"y": 0.1}}
    field = family(ie.EKF(plant=m.plant, prior=prior, **noise), ["EKF", "AGS-EKF", "Particle filter"])
    return ie.compare(field, runs=8, steps=200, tags="x", initial=initial)


def closed_loop():
    fs = williams_otto.build().fs
    controller = ie.NMPC(
        plant=fs.plant,
        horizon=10,
        setpoints={"X_P": 0.11},
        weights={"X_P": 1e4},
        move_weights={"F_B": 0.1, "T_R": 0.01},
        bounds={"F_B": (4, 7), "T_R": (70, 100)},
    )
    labels = ["EKF", "AGS-EKF", "AGS-EKF (published)", "GSF"]
    field = family(fs.estimator, labels, measurement_noise=on_each_sensor(fs.estimator, outliers))
    return ie.compare(field, controller=controller, initial="prior", runs=4, steps=80, skip=20)


STUDIES = {
    "batch": lambda: bad_guess(plants.batch_reactor, {"A": 1, "B": 0, "C": 4}, 120),
    "gas": lambda: bad_guess(plants.gas_reactor, {"A": 0.1, "B": 4.5}, 100),
    "resting-clipped": lambda: resting({"x": 0.01}),
    "resting-still": lambda: resting({}),
    "hidden-on-bound": lambda: hidden(None),
    "hidden-drawn": lambda: hidden("prior"),
    "sludge": sludge,
    "closed-loop": closed_loop,
    "outliers": lambda: reactor(outliers),
    "skewed": lambda: reactor(skewed),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or STUDIES:
        print(f"== {name}\n{STUDIES[name]()}\n", flush=True)
