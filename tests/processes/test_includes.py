"""The check of includes finds what it is there to find."""

import sys

from rig import SOURCE, ProcessTest


class TestIncludes(ProcessTest):
    def test_each_kind_of_breach_is_reported_and_nothing_else(self):
        files = {
            "runtime/include/paceline/worker.hpp": '#include "base/ids.hpp"',
            "runtime/consistency/a.cpp": '#include "base/ids.hpp"\n#include <boost/asio/post.hpp>',
            "runtime/client/a.cpp": '#include "runtime/control/a.hpp"\n#include "runtime/server/a.hpp"',
            "runtime/partition/a.cpp": '#include "runtime/wire/a.hpp"\n#include "runtime/checkpoint/a.hpp"',
            "train/a.cpp": '#include <paceline/worker.hpp>\n#include "data/a.hpp"\n#include "runtime/wire/role.hpp"',
            "transport/a.cpp": "#include <paceline/worker.hpp>",
        }
        for name, text in files.items():
            (self.scratch / name).parent.mkdir(parents=True, exist_ok=True)
            (self.scratch / name).write_text(text)
        errors = self.finish(self.start(sys.executable, SOURCE / "scripts/check_includes.py", self.scratch), 1)[1]
        assert [line.partition(": ")[0] for line in errors.splitlines()] == [
            "runtime/client/a.cpp:2",
            "runtime/consistency/a.cpp:2",
            "runtime/include/paceline/worker.hpp:1",
            "runtime/partition/a.cpp:2",
            "train/a.cpp:3",
            "transport/a.cpp:1",
        ]
