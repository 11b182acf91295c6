"""Time whole merges beside mergekit, hold them to settings.ini, and write results/merge.json.

Every contender is a process of its own, they take turns, and both follow one recipe. Their weights must agree.
Exits with 1 if a target is missed. Needs 11 GB of free disk for the deep models.
"""

import argparse
import importlib.metadata
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

from targets import HERE, missed

BIN, MODEL = Path(sys.executable).parent, "HuggingFaceTB/SmolLM2-135M"
OURS = [BIN / "entrenar", "merge", "recipe.yml", "-o", "entrenar"]
CONTENDERS = {"entrenar": OURS, "mergekit": [BIN / "mergekit-yaml", "recipe.yml", "mergekit"]}


def apart(function, *arguments):
    """Call a function in another process: a child starts with its parent's peak memory, so ours must stay low."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def prepare(folder):
    """The base, its Instruct tune, and a second tune that is generated: the base plus noise."""
    import numpy as np

    import entrenar as en
    from entrenar.formats.hub import locate

    model, rng = en.load_model(MODEL), np.random.default_rng(0)
    for weight in model.parameters():
        weight.data = weight.data + 0.01 * rng.standard_normal(weight.shape, np.float32)
    en.export.save_model(model, folder / "noisy", "bf16")
    for name, source in ("base", MODEL), ("instruct", f"{MODEL}-Instruct"):
        (folder / name).symlink_to(locate(source, lambda config: None))
    return en.get_num_threads()


def recipes(suffix=""):
    base, instruct, noisy = (f"./{name}{suffix}" for name in ("base", "instruct", "noisy"))
    slerp = {"merge_method": "slerp", "models": [{"model": instruct}], "parameters": {"t": 0.5}}
    ties = {"merge_method": "ties", "models": [{"model": instruct}, {"model": noisy}]}
    ties["parameters"] = {"weight": 0.5, "density": 0.5}
    return {each["merge_method"]: each | {"base_model": base, "dtype": "float32"} for each in (slerp, ties)}


def measure(folder, command, recipe):
    (folder / "recipe.yml").write_text(json.dumps(recipe))
    shutil.rmtree(folder / command[-1], ignore_errors=True)
    os.sync()  # so that nobody waits for another's writes
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        env = os.environ | {
            "HF_HUB_OFFLINE": "1",
            "PYTHONDONTWRITEBYTECODE": "",
        }  # as an installed package has it
        process = subprocess.Popen(list(map(str, command)), cwd=folder, env=env, stdout=log, stderr=log)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            sys.exit(log.seek(0) or log.read() or f"{command} was killed")
    memory = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"seconds": time.perf_counter() - started, "memory": memory}


def share_that_differs(folder, recipe):
    """Among the weights, leaving out those whose change is tied at a trimming threshold: they may fall either way."""
    import numpy as np
    from safetensors.torch import load_file

    def read(name):
        return {n: t.float().numpy() for n, t in load_file(folder / name / "model.safetensors").items()}

    ours, theirs, base = map(read, [*CONTENDERS, "base"])
    # mergekit sums lengths in float32, which alone moves its SLERP by 2e-5 from the result in float64.
    differs = {n: np.abs(ours[n] - t) > 1e-4 * np.abs(t).max() for n, t in theirs.items()}
    if density := recipe["parameters"].get("density"):
        for source in recipe["models"]:
            for name, tensor in read(source["model"]).items():
                size = np.abs(tensor - base[name])
                differs[name] &= size != np.sort(size, None)[-int(density * size.size)]
    return float(sum(map(np.count_nonzero, differs.values())) / sum(map(np.size, differs.values())))


def compare(folder, recipe, rounds):
    measure(folder, OURS, recipe)  # fills the compile cache, and the page cache for both
    trials = [{name: measure(folder, c, recipe) for name, c in CONTENDERS.items()} for _ in range(rounds)]
    if (differing := apart(share_that_differs, folder, recipe)) > 1e-6:
        sys.exit(f"{differing:.4%} of the weights differ from mergekit's, so the timings mean nothing.")
    found = {}
    for name in CONTENDERS:
        times = [trial[name]["seconds"] for trial in trials]
        found[name] = {"seconds": median(times), "fastest": min(times), "slowest": max(times)}
        found[name]["memory"] = median(trial[name]["memory"] for trial in trials)
    ours, peer = found.values()
    ratios = {"speed": peer["seconds"] / ours["seconds"], "memory": ours["memory"] / peer["memory"]}
    return {"contenders": found, "share_that_differs": differing} | ratios


def depth(folder):
    """Peak memory on files that really hold ten times the layers."""
    for name in "base", "instruct", "noisy":
        slices = [{"sources": [{"model": name, "layer_range": [0, 30]}]}] * 10
        measure(folder, [*OURS[:-1], f"{name}-deep"], {"merge_method": "passthrough", "slices": slices})
    found = {
        method: {
            layers: measure(folder, OURS, recipes(end)[method])["memory"]
            for layers, end in [(30, ""), (300, "-deep")]
        }
        for method in recipes()
    }
    return {"memory_by_layers": found, "growth": max(peaks[300] / peaks[30] for peaks in found.values())}


def report(work, result):
    """Print a result, and say whether it meets its targets."""
    for name, found in result.get("contenders", {}).items():
        seconds = "{seconds:.2f} s ({fastest:.2f} to {slowest:.2f})".format(**found)
        print(f"{work:7}{name:10}{seconds}  {found['memory'] / 1e9:.2f} GB")
    return not missed(f"merge_{work}", result)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--only", choices=[*recipes(), "depth"], help="measure this, and keep the other results"
    )
    options, path = parser.parse_args(), HERE / "results/merge.json"
    results, met = json.loads(path.read_text()) if options.only and path.exists() else {}, True
    with tempfile.TemporaryDirectory() as name:
        threads = apart(prepare, folder := Path(name))
        versions = {name: importlib.metadata.version(name) for name in ("mergekit", "torch", "numpy")}
        for work in [options.only] if options.only else [*recipes(), "depth"]:
            found = depth(folder) if work == "depth" else compare(folder, recipes()[work], options.rounds)
            met &= report(work, found)
            results |= {"threads": threads, "rounds": options.rounds, "versions": versions, work: found}
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(results, indent=1) + "\n")
    sys.exit(not met)


if __name__ == "__main__":
    main()
