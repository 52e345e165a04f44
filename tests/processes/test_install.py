"""What `cmake --install` leaves, used from another folder than it was installed in."""

import re

import pytest
from readme import run_library_example
from rig import BUILD, ProcessTest


class TestInstalled(ProcessTest):
    @pytest.fixture(autouse=True)
    def installation(self, isolation):
        self.finish(self.start("cmake", "--install", BUILD, "--prefix", self.scratch / "first"))
        self.prefix = (self.scratch / "first").rename(self.scratch / "moved")
        self.program = self.prefix / "bin/paceline"

    def output_of(self, *words):
        return self.finish(self.start(self.program, *words))[0]

    def test_a_project_finds_the_library_and_builds_the_readme(self):
        compiler = re.search(
            r'CMAKE_CXX_COMPILER "(.*)"', next(BUILD.glob("CMakeFiles/*/CMakeCXXCompiler.cmake")).read_text()
        )[1]
        flags = (f"-DCMAKE_PREFIX_PATH={self.prefix}", f"-DCMAKE_CXX_COMPILER={compiler}")
        run_library_example(self, "find_package(paceline 0.1 REQUIRED)", self.program, *flags)

    def test_the_command_trains_an_installed_job_file(self):
        assert "done: objective" in self.output_of("train", self.prefix / "share/paceline/conf/lasso-planted.toml")
        assert "Apache License" in (self.prefix / "share/doc/paceline/copyright").read_text()

    def test_it_has_a_version_and_an_example_for_each_subcommand(self):
        assert re.search(r"^paceline \d+\.\d+\.\d+\n$", self.output_of("--version"))
        names = re.findall(
            r"^  ([a-z]+) ", re.split("subcommands:", self.output_of("--help"), flags=re.IGNORECASE)[1], re.MULTILINE
        )
        assert len(names) == 11
        for name in names:
            assert re.search(rf"Example.*:\s+.*paceline {name}", self.output_of(name, "--help"))
