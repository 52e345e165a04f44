"""The code of the README and of the manual's first page, as a user would paste it."""

import re
import shlex

from rig import SOURCE


def block(language):
    return re.search(rf"```{language}\n(.*?)```", (SOURCE / "README.md").read_text(), re.DOTALL)[1]


def first_page():
    """As one shell script, which saves the page's files and runs its commands."""
    blocks = re.findall(r'```(\w+)(?: title="(.+?)")?.*\n((?s:.*?))```', (SOURCE / "docs/index.md").read_text())
    return "\n".join(
        f"printf %s {shlex.quote(code)} >{file}" if file else code
        for language, file, code in blocks
        if file or language == "sh"
    )


def run_library_example(test, finding, program, *flags):
    """Builds it in a project that gets the library by the CMake lines `finding`, and runs it with `program` serve."""
    project = test.scratch / "project"
    project.mkdir()
    (project / "readme.cpp").write_text(block("cpp"))
    (project / "rdma.cpp").write_text(
        "#include <paceline/paceline.hpp>\n"
        "int main(int, char** words) {\n"
        "  paceline::blocking::Worker({.coordinator = words[1], .transport = paceline::Transport::rdma}).leave();\n"
        "}\n"
    )
    targets = [
        f"add_executable({name} {name}.cpp)\ntarget_link_libraries({name} paceline::runtime)\n"
        for name in ("readme", "rdma")
    ]
    (project / "CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.25)\nproject(mine CXX)\n{finding}\n{''.join(targets)}"
    )
    for command in (["-G", "Ninja", "-S", project, "-B", project / "build", *flags], ["--build", project / "build"]):
        building = test.start("cmake", *command)
        output, errors = building.communicate(timeout=1800)
        assert building.returncode == 0, output + errors

    def serve():
        servers = test.start(program, "serve", "--out", test.scratch / "run")
        return servers, test.read_until(servers.stdout, "listens on").split()[-1]

    servers, address = serve()
    assert test.finish(test.start(project / "build/readme", address))[0] == "3.00\n"
    test.finish(servers)
    assert "<td>200<td>" in (test.scratch / "run/report.html").read_text()
    # With or without a card, it must get as far as the module.
    errors = test.start(project / "build/rdma", serve()[1]).communicate(timeout=60)[1]
    assert "libpaceline_verbs.so" not in errors
