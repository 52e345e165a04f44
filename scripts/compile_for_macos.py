"""Compiles and links the paceline command for macOS on arm64, from Linux:  compile_for_macos.py ZIG POSIX_BUILD

Zig brings Clang, libc++, and macOS's C headers and list of system calls. The other libraries' headers are this
machine's, and their Mac builds are missing. So the link passes if nothing else is undefined, and the result cannot run.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

LEFT_OUT = ("bench", "examples", "tests", "data/arrow")
HEADERS = """CLI boost fmt hwy jconfig.h jerror.h jmorecfg.h jpeglib.h libexif nlohmann oneapi openssl png.h pngconf.h
    pnglibconf.h toml++ unicode xxhash.h zconf.h zip.h zipconf.h zlib.h"""
THEIR_SYMBOLS = re.compile(
    r"__Z.{0,6}(3fmt|3hwy|4toml|\d+icu_\d)|_(dnnl|exif|jpeg|omp|png|zip)_|_[uU]\w+_\d\d$|_gz|_XXH"
    r"|_(ASN1|BIO|CRYPTO|ERR|EVP|OPENSSL|PEM|PKCS5|RAND|SSL|TLS|X509|X509V3)_|_HMAC$|_SHA256$"
)


def gather_headers(folder: Path) -> list[str]:
    """Without glibc's, which lie beside them."""
    flags = []
    for number, source in enumerate([Path("/usr/include"), *Path("/usr/include").glob("x86_64-*")]):
        (own := folder / f"include-{number}").mkdir(parents=True, exist_ok=True)
        for name in HEADERS.split():
            if (source / name).exists() and not (own / name).exists():
                (own / name).symlink_to(source / name)
        flags.append(f"-isystem{own}")
    return flags


def main(zig: str, build: Path) -> int:
    out = build / "macos"
    compiler = [zig, "c++", "-target", "aarch64-macos.13.3", "-w", *gather_headers(out)]
    os.environ["ZIG_GLOBAL_CACHE_DIR"] = os.environ["ZIG_LOCAL_CACHE_DIR"] = str(out / "cache")
    entries = json.loads((build / "compile_commands.json").read_text())
    entries = [each for each in entries if not str(Path(each["directory"], each["file"])).startswith(left_out(build))]

    def compile_one(number: int) -> int:
        flags = [word for word in shlex.split(entries[number]["command"]) if word.startswith(("-D", "-I", "-std"))]
        command = [*compiler, *flags, "-O1", "-g0", "-c", entries[number]["file"], "-o", str(out / f"{number}.o")]
        return subprocess.run(command, check=False).returncode

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        if any(list(pool.map(compile_one, range(len(entries))))):
            return 1
    link = [*compiler[:5], *(str(out / f"{number}.o") for number in range(len(entries))), "-o", str(out / "paceline")]
    errors = subprocess.run(link, capture_output=True, text=True, check=False).stderr
    undefined = set(re.findall(r"undefined symbol: (\S+)", errors))
    if lacking := sorted(name for name in undefined if not THEIR_SYMBOLS.match(name)):
        sys.exit(f"macOS lacks {', '.join(lacking)}")
    subprocess.run([*link, "-Wl,-undefined,dynamic_lookup"], check=True)
    print(f"{out / 'paceline'} is linked, and needs {len(undefined)} symbols of other libraries")
    return 0


def left_out(build: Path) -> tuple[str, ...]:
    return tuple(f"{root / folder}/" for root in (build, Path(__file__).resolve().parents[1]) for folder in LEFT_OUT)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], Path(sys.argv[2]).resolve()))
