"""Rehearses a real federation on this machine, through the commands of docs/deployment.md.

    python simulations/cross_silo.py                       three sites, synthetic files
    python simulations/cross_silo.py --sites 20
    python simulations/cross_silo.py --data ROOT --model unet
    python simulations/cross_silo.py --before CHECKOUT     set up with that release, and upgrade

It exits with 0 only if every result equals the inline engine's and no process is left.
"""

import argparse
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import psutil

SIZES = (30, 12, 3)  # cases per synthetic site, repeated; the last is under the minimum
_MARK = "FEDCRC_REHEARSAL"  # in the environment of every process that a rehearsal leads to


def write_cases(folder: Path, count: int, seed: int, models: tuple[str, ...] = ("unet",)) -> None:
    """Synthetic ellipsoids, and predictions of them that are a little off."""
    rng = np.random.default_rng(seed)
    voxels = np.indices((20, 20, 20)).transpose(1, 2, 3, 0)
    for i in range(count):
        centre, radii = rng.uniform(8, 12, 3), rng.uniform(3, 7, 3)
        arrays = {"masks": (np.linalg.norm((voxels - centre) / radii, axis=-1) < 1).astype("u1")}
        for model in models:
            distance = np.linalg.norm((voxels - centre - rng.normal(0, 0.8, 3)) / radii, axis=-1)
            arrays[model] = (1 / (1 + np.exp(8 * (distance - 0.9)))).astype("f4")
        for kind, array in arrays.items():
            (folder / kind).mkdir(parents=True, exist_ok=True)
            image = nibabel.Nifti1Image(array, np.diag([2.0, 2.0, 2.0, 1.0]))
            nibabel.save(image, folder / kind / f"patient-{seed}-{i}.nii.gz")


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def wait_for(condition: Callable[[], object], what: str, seconds: float = 180) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds:g} s for {what}.")
        time.sleep(0.1)


class Rehearsal:
    """Runs fedcrc's commands. Each party has a directory and a cache of its own."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.release: Path | None = None  # a checkout to run, in place of the installed fedcrc
        self.services: dict[str, subprocess.Popen[bytes]] = {}

    def _place(self, party: str) -> dict[str, Any]:
        (self.root / party).mkdir(parents=True, exist_ok=True)
        own = {_MARK: str(self.root), "FEDCRC_CACHE": str(self.root / party / "cache")}
        own |= {"PYTHONPATH": str(self.release)} if self.release else {}
        # As under systemd, the Python environment is not on PATH.
        return {"cwd": self.root / party, "env": {**os.environ, **own, "PATH": os.defpath}}

    def run(self, party: str, *words: object, status: int = 0) -> str:
        command = [sys.executable, "-Pm", "fedcrc", *map(str, words)]
        done = subprocess.run(command, capture_output=True, text=True, **self._place(party))
        if done.returncode != status:
            raise RuntimeError(f"{words} gave {done.returncode}:\n{done.stdout}{done.stderr}")
        return done.stdout + done.stderr

    def spawn(self, party: str, *words: object, log: str = "output") -> subprocess.Popen[bytes]:
        place = self._place(party)
        with (self.root / party / log).open("wb") as file:
            command = [sys.executable, "-Pm", "fedcrc", *map(str, words)]
            return subprocess.Popen(command, stdout=file, stderr=file, **place)

    def start(self, party: str, *words: object) -> None:
        self.services[party] = self.spawn(party, *words)

    def output(self, party: str) -> str:
        return (self.root / party / "output").read_text()

    def wait_until_up(self, *parties: str) -> None:
        def is_up(party: str) -> bool:
            if self.services[party].poll() is not None:
                raise RuntimeError(f"{party} ended:\n{self.output(party)}")
            return "Ctrl-C" in self.output(party)

        wait_for(lambda: all(map(is_up, parties)), f"{parties} to come up", 600)

    def stop(self, party: str) -> int:
        process = self.services.pop(party)
        process.terminate()
        return process.wait(60)

    def kill(self, party: str) -> None:
        process = self.services.pop(party)
        process.kill()
        process.wait()

    def sent(self, party: str) -> list[dict[str, Any]]:
        log = self.root / party / "site" / "sent.jsonl"
        return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []

    def processes(self) -> list[psutil.Process]:
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get(_MARK) == str(self.root)
        ]

    def close(self) -> list[psutil.Process]:
        """Stop every service. Returns the processes that outlived that, now killed."""
        for process in self.services.values():
            process.terminate()
        while self.services:
            self.services.popitem()[1].wait(60)
        with suppress(TimeoutError):
            wait_for(lambda: not self.processes(), "killed processes to go", 5)
        left = self.processes()
        for straggler in left:
            straggler.kill()
        return left


def read(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def require(holds: object, claim: str) -> None:
    print(f"{'ok' if holds else 'FAILED':6} {claim}", flush=True)
    if not holds:
        raise SystemExit(1)


def lay_out(root: Path, count: int, data: Path | None) -> tuple[list[str], Path]:
    """The sites' names, and the folder with each one's new cases."""
    if data is None:
        names = [f"site-{i + 1:02}" for i in range(count)]
        for i, name in enumerate(names):
            write_cases(root / "data" / name, SIZES[i % len(SIZES)], seed=i)
            write_cases(root / "new" / name, 6, seed=1000 + i)
        return names, root / "new"
    names = sorted(masks.parent.name for masks in data.glob("*/masks"))[:count]
    require(len(names) == count, f"{data} holds {count} sites")
    for name in names:
        shutil.copytree(data / name, root / "data" / name, copy_function=shutil.copyfile)
        later = {mask.name.partition(".")[0] for mask in sorted((data / name).glob("masks/*"))[::3]}
        for file in list((root / "data" / name).glob("*/*")):
            if file.name.partition(".")[0] in later:
                (kind := root / "new" / name / file.parent.name).mkdir(parents=True, exist_ok=True)
                file.parent.chmod(0o700)
                file.rename(kind / file.name)
    return names, root / "new"


def timed(it: Rehearsal, out: str, repeats: int) -> list[float]:
    seconds = []
    for i in range(repeats):
        began = time.monotonic()
        it.run("coordinator", "calibrate", "engine=deployed", f"out={out}{i}")
        seconds.append(time.monotonic() - began)
    return seconds


def summary(seconds: list[float]) -> str:
    return f"median {statistics.median(seconds):.1f} s ({', '.join(f'{s:.1f}' for s in seconds)})"


def come_online(it: Rehearsal, names: list[str], *join: str) -> None:
    it.start("coordinator", "coordinator", "start")
    it.wait_until_up("coordinator")
    for name in names:
        it.start(name, "site", "join", *join)
    it.wait_until_up(*names)
    status = it.run("coordinator", "coordinator", "status")
    require(f"{len(names)} online" in status, "all are online")


def rehearse(it: Rehearsal, count: int, data: Path | None, model: str, repeats: int) -> None:
    root, hub, before = it.root, it.root / "coordinator", []
    names, new = lay_out(root, count, data)
    it.run("coordinator", "coordinator", "create", f"address={free_address()}")
    for name in names:
        cases = (f"data.root={root / 'data' / name}", f"data.model={model}")
        it.run(name, "site", "init", f"name={name}", *cases, f"new.root={new / name}")
    it.run(
        "coordinator", "coordinator", "enrol", *(root / n / "site/enrolment.json" for n in names)
    )
    come_online(it, names, f"invitation={hub / 'federation/invitation.json'}")
    if it.release:
        before = timed(it, "before", repeats)
        require(not it.close(), "the earlier release has stopped")
        it.release = None
        come_online(it, names)

    inline = ("data=folders", f"data.model={model}", "engine=inline")
    it.run("inline", "calibrate", *inline, f"data.root={root / 'data'}", "min_cases=5", "out=run")
    everyone, earlier = levels(root / "inline/run"), len(it.sent(names[0]))
    expected = {name: None if own["withheld"] else own for name, own in everyone.items()}
    load, seconds = os.getloadavg()[0], timed(it, "run", repeats)
    equal = all(levels(hub / f"run{i}") == expected for i in range(repeats))
    require(equal, "the result equals inline's, less what small sites keep to themselves")
    rounds = (len(it.sent(names[0])) - earlier) / repeats
    for name in names:
        if (root / name / "site/waiting").exists():  # it is weaker than the earlier release's
            it.run(name, "site", "accept")
    own = {name: levels(root / name / "site")[name] for name in names}
    require(own == everyone, "each site holds the level that inline gives it")
    require("What left" in report(it, names[0]), "a site's report says what left")

    if name := next((n for n in names if everyone[n]["threshold"]), None):
        predictions = root / "data" / name / model
        it.run(name, "apply", "calibration=site/calibration.json", f"input={predictions}", "out=m")
        require(any((root / name / "m").iterdir()), "a site's calibration makes masks")
    it.run("coordinator", "evaluate", "calibration=run0", "engine=deployed", "out=test")
    it.run("inline", "evaluate", "calibration=run", *inline, f"data.root={new}", "out=test")
    risks = [tested(party / "test/result.json") for party in (hub, root / "inline")]
    require(risks[0] and risks[0].items() <= risks[1].items(), "evaluate equals inline's")

    victim, again = names[-1], ("calibrate", "engine=deployed", "out=again")
    it.kill(victim)
    said = it.run("coordinator", *again, "engine.timeout=5", status=1)
    require(victim in said and not (hub / "again").exists(), "a killed site is named; no result")
    it.start(victim, "site", "join")
    it.stop("coordinator")
    it.start("coordinator", "coordinator", "start")
    it.wait_until_up("coordinator", victim)
    it.run("coordinator", *again, "engine.timeout=300")
    require(levels(hub / "again") == expected, "a rerun after restarts is the same")
    it.run("coordinator", "coordinator", "revoke", victim)
    require(it.services[victim].wait(120) and "revoked" in it.output(victim), "revoking refuses it")

    print(
        f"{count} sites: {rounds:g} rounds, {summary(seconds)}, on {os.cpu_count()} cores with a "
        f"load average of {load:.1f} beforehand."
    )
    if before:
        ratio = statistics.median(before) / statistics.median(seconds)
        print(f"The earlier release: {summary(before)}, which is {ratio:.1f} times as long.")


def levels(folder: Path) -> dict[str, Any]:
    """Each site's entry, if it is known there.

    Left out are the kinds of case, which a small site adds to at home, and two figures that a site
    from the first release does not allow.
    """
    sites, apart = (
        read(folder / "calibration.json")["sites"],
        dict.fromkeys(("kind", "lesions", "patients")),
    )
    return {n: None if own["status"] == "undisclosed" else own | apart for n, own in sites.items()}


def report(it: Rehearsal, name: str) -> str:
    it.run(name, "site", "report")
    return (it.root / name / "site/report.html").read_text(encoding="utf-8")


def tested(result: Path) -> dict[str, tuple[int, float]]:
    (run,) = read(result)["runs"]
    figures = {name: site["figures"] for name, site in run["sites"].items()}
    return {name: (own["n"], own["risk"]) for name, own in figures.items() if own}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", nargs="?", type=Path, help="the same as --data")
    parser.add_argument("--data", type=Path, help="ROOT/<site>/masks beside ROOT/<site>/<model>")
    parser.add_argument("--model", help="default: the first that the data holds")
    parser.add_argument("--sites", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=1, help="calibrations to time")
    parser.add_argument("--before", type=Path, help="a checkout of an earlier release")
    given = parser.parse_args()
    if given.sites < 1 or given.repeats < 1:
        parser.error("--sites and --repeats must be at least 1")
    data = given.data or given.folder
    held = {p.name for p in data.glob("*/*") if p.is_dir()} - {"masks", "images"} if data else ()
    with tempfile.TemporaryDirectory(prefix="fedcrc-rehearsal-") as root:
        it = Rehearsal(Path(root))
        it.release = given.before and given.before.absolute()
        try:
            rehearse(it, given.sites, data, given.model or min(held, default="unet"), given.repeats)
        finally:
            left = it.close()
        require(not left, "no process is left")


if __name__ == "__main__":
    main()
