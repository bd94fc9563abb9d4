"""Runs, stops, cleaning, rollbacks and damage in a seeded order, among files of the user's own.

Each step of a run is one move, so the other moves fall between any two. `INTERLEAVINGS` asks for more seeds.
"""

import contextlib
import os
import random
import re
from pathlib import Path

import pytest

from tests.support import samples, steps
from trainlane import client
from trainlane.client import predicting
from trainlane.client.cleaning import clean
from trainlane.errors import TrainlaneError

MOVES = {"advance": 14, "stop": 1, "prepare": 1, "clean": 4, "rollback": 1, "damage": 2, "plant": 3}
SETTINGS = ["model.name=mnist-cnn", "train.max_steps=1", "gate.metric=loss", "gate.tolerance=10", "gate.name=served"]
HARMS = [
    lambda file: file.unlink(),
    lambda file: file.write_bytes(b""),
    lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
    lambda file: file.write_bytes(bytes(byte ^ 0xAA for byte in file.read_bytes())),
]


class Scenario:
    def __init__(self, space, sources, seed):
        self.space, self.sources, self.random = space, sources, random.Random(seed)
        self.live, self.own_files, self.published, self.harmed = {}, {}, {}, []
        self.current = None
        samples.class_folders(space.datasets / "photos", {"cat": 1})
        self.own_files = {path: path.read_bytes() for path in space.datasets.rglob("*.png")}

    def advance(self):
        """Start a run, continue an old one, or take a live one's next step, which may be to promote."""
        number = self.random.randrange(3)
        name, given = f"run-{number}", [f"data.source={self.sources[number % 2]}", f"train.seed={number}"]
        if name not in self.live:
            self.live[name] = steps.Stepwise(self.space, name, *SETTINGS, *given)
            self.live[name].was_stopped = False
        ran = self.live[name]
        for _ in range(self.random.choice([1, 2, 3])):
            if ran.code is None:
                ran.step()
        if ran.code is None:
            return
        del self.live[name]
        error = ran.said("error")
        assert "step failed with" not in error, error
        assert ran.code == 0 or ran.was_stopped or self.harmed, error
        if ran.code == 0 and (version := Path(ran.result.gate.published).name) not in self.published:
            self.published[version], self.current = (ran.run.model / "model.safetensors").read_bytes(), version

    def stop(self):
        for name in self.random.sample(sorted(self.live), min(len(self.live), 1)):
            with contextlib.suppress(TrainlaneError):
                client.stop(name, workspace=self.space.root)
                self.live[name].was_stopped = True

    def prepare(self):
        with contextlib.suppress(TrainlaneError) if self.harmed else contextlib.nullcontext():
            samples.prepared(self.random.choice(self.sources), self.space)

    def clean(self):
        live = [ran for ran in self.live.values() if not ran.was_stopped]
        folders = [ran.run.path for ran in live]
        if sharded := [ran for ran in live if ran.last_step not in ("plan", "download")]:
            folders += [self.dataset_of[int(ran.run.name[-1]) % 2] for ran in sharded]
        before = [samples.files_of(folder) for folder in folders]
        clean(lambda offered: True, days=0, workspace=self.space.root)
        assert [samples.files_of(folder) for folder in folders] == before

    def rollback(self):
        with contextlib.suppress(TrainlaneError):
            self.current = client.rollback("served", workspace=self.space.root).version

    def _paths(self):
        """Attempts' logs are most of the files and matter least, so each kind of path gets the same chance."""
        kinds = {}
        for path in sorted(self.space.root.rglob("*")):
            kinds.setdefault(re.sub(r"[0-9a-f]{20}|\d+|(?<=logs/).*", "", str(path)), []).append(path)
        return [self.random.choice(paths) for paths in kinds.values()]

    def damage(self):
        files = [path for path in self._paths() if path.is_symlink() or (path.is_file() and path.stat().st_size)]
        if files := [path for path in files if path not in self.own_files]:
            self.harmed.append(file := self.random.choice(files))
            (HARMS[0] if file.is_symlink() else self.random.choice(HARMS))(file)

    def plant(self):
        folders = [path for path in self._paths() if path.is_dir() and not path.is_symlink()]
        # Hidden folders are ours throughout, and a download that has gained a file is refused.
        folders = [path for path in folders if not re.search(r"/\.|downloads/.", str(path))]
        file = self.random.choice(folders) / f"notes-{len(self.own_files)}.txt"
        file.write_bytes(self.own_files.setdefault(file, self.random.randbytes(20)))

    def check(self):
        assert {path: path.exists() and path.read_bytes() for path in self.own_files} == self.own_files
        client.runs(workspace=self.space.root)
        client.models(workspace=self.space.root)
        if self.current:
            try:
                folder = Path(client.predict("served", ["x"], workspace=self.space.root))
            except TrainlaneError as error:
                assert "served" in str(error) and any(path.is_relative_to(self.space.models) for path in self.harmed)
            else:
                assert (folder / "model.safetensors").read_bytes() == self.published[self.current]


@pytest.mark.parametrize("seed", range(int(os.environ.get("INTERLEAVINGS", 3))))
def test_nothing_is_lost(space, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(predicting, "ask", lambda question, task, folder, *_: folder)
    folder, archive = samples.idx_folder(tmp_path / "a", 20, 8), tmp_path / "b.tgz"
    archive.write_bytes(samples.tar_bytes(samples.files_of(samples.idx_folder(tmp_path / "b", 20, 8, seed=1))))
    scenario = Scenario(space, [folder, archive], seed)
    scenario.dataset_of = [samples.prepared(source, space) for source in scenario.sources]
    for move in scenario.random.choices(list(MOVES), list(MOVES.values()), k=70):
        print(move, {name: ran.last_step for name, ran in scenario.live.items()}, scenario.harmed[-1:])
        getattr(scenario, move)()
        scenario.check()
    assert scenario.published or scenario.harmed
