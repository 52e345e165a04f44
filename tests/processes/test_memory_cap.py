"""Trains on data four times the size of a control group's memory. `make test-large` runs this; it needs root."""

import os
import random
import struct
from pathlib import Path

from training import TrainingTest, summary_of

CAP_BYTES = 256 << 20
SAMPLE_BYTES = 64 * 64


class TestMemoryCap(TrainingTest):
    def capped_group(self):
        """One below this process's own, under either version of control groups."""
        own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
        root = Path("/sys/fs/cgroup/memory" if "memory" in own else "/sys/fs/cgroup")
        parent = root / own.get("memory", own.get("", "")).lstrip("/")
        group = (parent if parent.exists() else root) / f"paceline-test-{os.getpid()}"
        group.mkdir()
        self.cleanups.callback(group.rmdir)
        (group / ("memory.limit_in_bytes" if "memory" in own else "memory.max")).write_text(str(CAP_BYTES))
        return group

    def test_data_of_four_times_the_cap_trains(self):
        count = 4 * CAP_BYTES // SAMPLE_BYTES
        noise = random.Random(0)
        bright = [bytes(min(255, value + 60 * label) for value in range(256)) for label in range(2)]
        for old in self.data.iterdir():
            old.unlink()
        with (self.data / "images-idx3-ubyte").open("wb") as images:
            images.write(struct.pack(">4I", 0x803, count, 64, 64))
            images.writelines(noise.randbytes(SAMPLE_BYTES).translate(bright[row % 2]) for row in range(count))
            images.flush()
            os.fsync(images.fileno())
            os.posix_fadvise(images.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # Or its pages would count as ours.
        (self.data / "labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, count) + b"\0\1" * (count // 2))

        wrapper = ("sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', self.capped_group())
        settings = ("train.epochs=1", "train.batch=64", "model.hidden=64", "optimizer.lr=0.001")
        launcher, out = self.start_training(*settings, "data.sharding=distribution-aware", wrapper=wrapper)
        assert self.finish(launcher)[1] == ""
        summary = summary_of(out)
        print(f"{summary['samples_per_second']:.0f} samples/s, data_wait_fraction {summary['data_wait_fraction']:.2f}")
        assert summary["test_accuracy"] > 0.99
        assert summary["samples"] >= 0.8 * count
